package doctor

import (
	"errors"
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

func (p *patient) checkLink() Finding {
	attrs := p.link.Attrs()
	switch {
	case !isEthernet(attrs.HardwareAddr):
		return fail("not an Ethernet interface", "choose one that is, or make a pair with `xroce testenv up`")
	case attrs.Flags&net.FlagUp == 0:
		return fail("down", "run `ip link set "+p.name+" up`")
	case !p.state.Port.Up:
		return fail("no carrier", "check the cable and the switch's port, or bring up the veth's peer")
	}
	if master, err := netlink.LinkByIndex(attrs.MasterIndex); attrs.MasterIndex != 0 && err == nil && master.Type() != "vrf" {
		name := master.Attrs().Name
		return warn(fmt.Sprintf("a port of %s %s", master.Type(), name), "attach to "+name+" if that has the addresses")
	}
	return ok("%s, up", p.link.Type())
}

func (p *patient) checkMode() Finding {
	status, survey := &p.device.Status, &p.survey
	attached := p.agentErr == nil
	switch {
	case attached && status.Mode == loader.Native.String() && status.XDPReplies:
		return ok("native")
	case p.surveyErr != nil:
		return fromError(Fail, p.surveyErr)
	case survey.DeafPeer:
		return warn("no native answers: the veth's peer has neither native XDP nor GRO",
			"attach xroce to the peer too, or run `ethtool -K PEER gro on` where the peer is")
	case !survey.Native:
		return warn("generic: the driver offers no native XDP", "none is needed, but an interface whose driver has XDP is faster")
	case survey.NativeObstacles != nil:
		return fromError(Warn, fmt.Errorf("generic: %w", survey.NativeObstacles))
	case attached:
		return warn(status.Mode+": "+status.ModeReason, "see to that reason, and attach again with --mode auto")
	}
	return ok("the driver offers native XDP")
}

func (p *patient) checkMTU() Finding {
	link := p.state.Port.LinkMTU
	path := wire.MTUForLink(link)
	detail := fmt.Sprintf("link %d, path up to %d", link, path)
	switch {
	case path == 0:
		return fail(fmt.Sprintf("link %d, too small for RoCE", link), "run `ip link set "+p.name+" mtu 1500`")
	case path < wire.MaxMTU && p.survey.NativeUpTo == 0:
		return warn(detail, "for more bandwidth, run `ip link set "+p.name+" mtu 9000` if the switches and the peers allow it")
	case path < wire.MTUForLink(min(p.survey.NativeUpTo, 3000)):
		return warn(detail, "for more bandwidth, run `ip link set "+p.name+" mtu 3000` if the switches and the peers allow it")
	}
	return ok("%s", detail)
}

func (p *patient) checkOffloads() Finding {
	features, err := readOffloads(p.name)
	if err != nil {
		return warn("cannot be read: "+err.Error(), "look at `ethtool -k "+p.name+"`")
	}
	return judgeOffloads(p.name, features, p.hasVLANs())
}

func readOffloads(name string) (map[string]bool, error) {
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return nil, err
	}
	defer tool.Close()
	return tool.Features(name)
}

func (p *patient) hasVLANs() bool {
	return slices.ContainsFunc(p.state.Port.Addresses, func(addr netip.Addr) bool { return p.state.VLANs[addr] != 0 })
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

func (p *patient) checkAddresses() Finding {
	addresses := p.state.Port.Addresses
	remedy := "add one with `ip address add ADDRESS/PREFIX dev " + p.name + "`"
	switch {
	case len(addresses) == 0:
		return fail("none", remedy)
	case !slices.ContainsFunc(addresses, netip.Addr.IsGlobalUnicast):
		return warn("only link-local ones", remedy)
	case len(addresses) > 1:
		return ok("%s and %d more", addresses[0], len(addresses)-1)
	}
	return ok("%s", addresses[0])
}

func (p *patient) checkPrograms() Finding {
	_, foreign := errors.AsType[*loader.ForeignProgramError](p.survey.Obstacle)
	switch {
	case p.agentErr == nil || p.survey.Xroce:
		return ok("the XDP program is xroce's")
	case p.surveyErr != nil:
		return fromError(Warn, p.surveyErr)
	case foreign:
		return fromError(Fail, p.survey.Obstacle)
	case p.survey.Obstacle != nil:
		return fromError(Warn, p.survey.Obstacle)
	}
	return ok("no XDP program is attached")
}

func (p *patient) checkOtherRDMA() Finding { return findOtherRDMA("/sys/class/infiniband", p.name) }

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
