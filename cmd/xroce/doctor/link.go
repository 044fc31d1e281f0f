package doctor

import (
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
)

func (s *subject) checkLink() Finding {
	attrs := s.link.Attrs()
	switch {
	case attrs.Flags&net.FlagUp == 0:
		return fail("down", "run `ip link set "+s.name+" up`")
	case !s.state.Port.Up:
		return fail("no carrier", "check the cable and the switch's port, or bring up the veth's peer")
	}
	if master, err := netlink.LinkByIndex(attrs.MasterIndex); attrs.MasterIndex != 0 && err == nil && master.Type() != "vrf" {
		name := master.Attrs().Name
		return warn(fmt.Sprintf("a port of %s %s", master.Type(), name), "attach to "+name+" if that has the addresses")
	}
	return ok("%s, up", s.link.Type())
}

// mode returns the one that the interface has, or would be given.
func (s *subject) mode() loader.Mode {
	if mode, err := loader.ParseMode(s.device.Status.Mode); err == nil {
		return mode
	}
	return s.survey.Auto
}

func (s *subject) checkMode() Finding {
	status, survey := &s.device.Status, &s.survey
	attached := s.agentErr == nil
	switch {
	case attached && status.Mode == loader.Native.String() && status.XDPReplies:
		return ok("native")
	case s.surveyErr != nil:
		return fromError(Fail, s.surveyErr)
	case attached && status.Mode == loader.Native.String():
		return warn("no native answers: the veth's peer has neither native XDP nor GRO",
			"attach again with --mode auto, or run `ethtool -K PEER gro on` where the peer is")
	case attached && status.Mode == loader.Generic.String():
		return warn("generic XDP, which turns GRO off and misses packets that tc redirects", "attach again with --mode auto")
	case attached && status.Mode == loader.TC.String() && !status.XDPReplies:
		return warn("tc: "+status.ModeReason, "attach the veth's peer again with --mode auto")
	case survey.NativeObstacles != nil:
		return fromError(Warn, fmt.Errorf("tc: %w", survey.NativeObstacles))
	case survey.Auto == loader.TC:
		return ok("tc: %s", survey.AgainstXDP)
	case attached:
		return ok("%s: %s", status.Mode, status.ModeReason)
	case !survey.Native:
		return ok("native if the driver accepts it, and otherwise tc")
	}
	return ok("the driver offers native XDP")
}

func (s *subject) checkMTU() Finding {
	link := s.state.Port.LinkMTU
	path := wire.MTUForLink(link)
	detail := fmt.Sprintf("link %d, path up to %d", link, path)
	switch {
	case path == 0:
		return fail(fmt.Sprintf("link %d, too small for RoCE", link), "run `ip link set "+s.name+" mtu 1500`")
	case path < wire.MaxMTU && s.survey.NativeUpTo == 0:
		return warn(detail, "for more bandwidth, run `ip link set "+s.name+" mtu 9000` if the switches and the peers allow it")
	case path < wire.MTUForLink(min(s.survey.NativeUpTo, 3000)):
		return warn(detail, "for more bandwidth, run `ip link set "+s.name+" mtu 3000` if the switches and the peers allow it")
	}
	return ok("%s", detail)
}

func (s *subject) checkOffloads() Finding {
	features, err := readOffloads(s.name)
	if err != nil {
		return warn("cannot be read: "+err.Error(), "look at `ethtool -k "+s.name+"`")
	}
	// The tc hook minds no offload, and checkMode has named any that keeps XDP out.
	if s.mode() == loader.TC {
		features = nil
	}
	return judgeOffloads(s.name, features, s.hasVLANs())
}

func readOffloads(name string) (map[string]bool, error) {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return nil, err
	}
	defer tool.Close()
	return tool.Features(name)
}

func (s *subject) hasVLANs() bool {
	return slices.ContainsFunc(s.state.Port.Addresses, func(addr netip.Addr) bool { return s.state.VLANs[addr] != 0 })
}

func judgeOffloads(name string, on map[string]bool, tagged bool) Finding {
	var details, switches []string
	for _, offload := range []struct {
		harms        bool
		detail, flag string
	}{
		{on["rx-lro"], "LRO is on, with which drivers refuse native XDP", "lro"},
		{on["rx-gro-hw"], "hardware GRO is on, with which some drivers refuse native XDP", "rx-gro-hw"},
		{on["rx-vlan-hw-parse"] && tagged, "the NIC strips VLAN tags, so XDP cannot check them", "rxvlan"},
	} {
		if offload.harms {
			details, switches = append(details, offload.detail), append(switches, offload.flag+" off")
		}
	}
	if len(details) == 0 {
		return ok("none is in the way")
	}
	return warn(strings.Join(details, "; "), "run `ethtool -K "+name+" "+strings.Join(switches, " ")+"`")
}

func (s *subject) checkAddresses() Finding {
	addresses := s.state.Port.Addresses
	remedy := "add one with `ip address add ADDRESS/PREFIX dev " + s.name + "`"
	switch {
	case len(addresses) == 0:
		return fail("none", remedy)
	case !slices.ContainsFunc(addresses, func(addr netip.Addr) bool { return !addr.IsLinkLocalUnicast() }):
		return warn("only link-local ones", remedy)
	case len(addresses) > 1:
		return ok("%s and %d more", addresses[0], len(addresses)-1)
	}
	return ok("%s", addresses[0])
}

func (s *subject) checkPrograms() Finding {
	switch survey := &s.survey; {
	case len(survey.Ahead) > 0:
		return warn(fmt.Sprint("the tc programs ", survey.Ahead, " run before xroce's, which gets only what they hand on"),
			"if RoCE does not arrive, detach and attach again, which puts xroce first")
	case survey.Foreign != nil:
		return ok("%s, and xroce gets what that passes", survey.Foreign.Cause())
	case s.agentErr == nil || survey.Xroce != 0:
		return ok("xroce's program is attached")
	case s.surveyErr != nil:
		return fromError(Warn, s.surveyErr)
	case survey.Uninspected != nil:
		return fromError(Warn, survey.Uninspected)
	}
	return ok("no XDP program is attached")
}

func (s *subject) checkOtherRDMA() Finding { return findOtherRDMA("/sys/class/infiniband", s.name) }

// findOtherRDMA looks for a kernel device that wants the same UDP port.
func findOtherRDMA(class, name string) Finding {
	files, _ := filepath.Glob(class + "/*/ports/*/gid_attrs/ndevs/0") // the pattern is valid
	for _, file := range files {
		if text, err := os.ReadFile(file); err == nil && strings.TrimSpace(string(text)) == name {
			device, _, _ := strings.Cut(strings.TrimPrefix(file, class+"/"), "/")
			return warn("the kernel's RDMA device "+device+" is on this interface, and only one of the two gets its RoCE packets",
				"remove Soft-RoCE with `rdma link delete "+device+"`; on an RDMA NIC turn RoCE off, or use the NIC's own")
		}
	}
	return ok("no other RDMA device is on this interface")
}
