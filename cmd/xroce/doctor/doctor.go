// Package doctor says whether xroce can run on an interface, how well, and what
// to do about whatever is in the way. It changes nothing.
package doctor

import (
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/hostnet"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
)

// Verdict is the outcome of a check.
type Verdict string

// Warn is for what works but could work better, and Fail for what does not work.
const (
	OK   Verdict = "ok"
	Warn Verdict = "warn"
	Fail Verdict = "fail"
)

// A Finding is the result of one check. All but OK ones have a remedy.
type Finding struct {
	Check   string  `json:"check"`
	Verdict Verdict `json:"verdict"`
	Detail  string  `json:"detail"`
	Remedy  string  `json:"remedy,omitzero"`
}

// A Report is what `xroce doctor --json` prints for an interface.
type Report struct {
	Interface string `json:"interface"`
	// OK says that no check failed.
	OK       bool      `json:"ok"`
	Findings []Finding `json:"checks"`
}

func ok(format string, args ...any) Finding {
	return Finding{Verdict: OK, Detail: fmt.Sprintf(format, args...)}
}

func warn(detail, remedy string) Finding {
	return Finding{Verdict: Warn, Detail: detail, Remedy: remedy}
}
func fail(detail, remedy string) Finding {
	return Finding{Verdict: Fail, Detail: detail, Remedy: remedy}
}

// fromError splits one of xroce's errors, which read "cause; remedy".
func fromError(verdict Verdict, err error) Finding {
	text, _, _ := strings.Cut(err.Error(), "\n")
	cause, remedy, found := strings.Cut(text, "; ")
	if !found {
		remedy = "look in the kernel's log, `dmesg`, for the reason"
	}
	return Finding{Verdict: verdict, Detail: cause, Remedy: remedy}
}

// A subject is all that is known of an interface.
type subject struct {
	name       string
	link       netlink.Link
	state      hostnet.State
	privileges error
	survey     loader.Survey
	surveyErr  error
	// device is valid if agentErr is nil.
	device   client.Snapshot
	agentErr error
}

// Candidates returns the interfaces that are attached or, if none is, those that are
// devices anyway and all other Ethernet ones.
func Candidates() ([]string, error) {
	names, attached, err := ondemand.Devices()
	if attached || err != nil {
		return names, err
	}
	all, err := net.Interfaces()
	for _, iface := range all {
		if isEthernet(iface.HardwareAddr) && !slices.Contains(names, iface.Name) {
			names = append(names, iface.Name)
		}
	}
	if len(names) == 0 && err == nil {
		err = ondemand.ErrNoDevice
	}
	return names, err
}

func isEthernet(address net.HardwareAddr) bool { return len(address) == len(wire.MAC{}) }

// Examine checks an interface of the calling thread's network namespace.
func Examine(name string) (Report, error) {
	s, err := newSubject(name)
	if err != nil {
		return Report{}, err
	}
	report := Report{Interface: s.name, OK: true}
	run := func(name string, check func() Finding) {
		finding := check()
		finding.Check = name
		report.Findings, report.OK = append(report.Findings, finding), report.OK && finding.Verdict != Fail
	}
	run("privileges", s.checkPrivileges)
	if s.onSockets() {
		run("link", s.checkLink)
		run("mode", s.checkSockets)
		run("mtu", s.checkMTU)
		run("addresses", s.checkAddresses)
	} else {
		run("kernel", s.checkKernel)
		run("link", s.checkLink)
		run("mode", s.checkMode)
		run("mtu", s.checkMTU)
		run("offloads", s.checkOffloads)
		run("addresses", s.checkAddresses)
		run("programs", s.checkPrograms)
	}
	run("rdma", s.checkOtherRDMA)
	run("agent", s.checkAgent)
	run("firewall", s.checkFirewall)
	if s.agentErr == nil {
		run("traffic", s.checkTraffic)
	}
	return report, nil
}

func newSubject(name string) (*subject, error) {
	iface, err := client.FindInterface(name)
	if err != nil {
		return nil, err
	}
	s := &subject{name: iface.Name, privileges: loader.CheckPrivileges()}
	if s.link, err = netlink.LinkByIndex(iface.Index); err != nil {
		return nil, fmt.Errorf("read %s: %w", s.name, err)
	}
	s.survey, s.surveyErr = loader.SurveyInterface(iface.Index)
	session, err := client.Dial(s.name, protocol.AdminSession)
	if err == nil {
		defer session.Close()
		s.device, err = session.Snapshot()
	}
	s.agentErr = err
	read := hostnet.ReadState
	if s.onSockets() {
		read = hostnet.ReadStateForSockets
	}
	s.state, err = read(iface.Index)
	return s, err
}

// onSockets reports whether this user's programs run there without a hook, and could not have one.
func (s *subject) onSockets() bool {
	if s.agentErr == nil {
		return s.device.Status.Mode == loader.Socket.String()
	}
	unattached := errors.Is(s.agentErr, client.ErrNoAgent) && s.survey.Xroce == 0
	return !isEthernet(s.link.Attrs().HardwareAddr) || unattached && s.privileges != nil
}

func (s *subject) checkSockets() Finding {
	if taken := s.device.Status.PortError; taken != "" {
		return fromError(Warn, errors.New(taken))
	}
	return ok("socket: programs run without attaching")
}

func (s *subject) checkPrivileges() Finding {
	switch {
	case s.privileges == nil:
		return ok("enough to attach")
	case s.agentErr == nil:
		return ok("enough to use the device, though not to attach")
	}
	lack := fromError(Warn, s.privileges)
	return warn("enough to run programs, but not to attach: "+lack.Detail, "for a hook's lower latency, attach as root, with sudo")
}

// tryProgram goes beyond probes, since verifiers differ from kernel to kernel.
var tryProgram = sync.OnceValue(func() error {
	if err := loader.Probe(); err != nil {
		return err
	}
	device, err := loader.Load()
	if err != nil {
		return err
	}
	_, xdpErr := device.Program(loader.Native)
	_, tcErr := device.Program(loader.TC)
	return errors.Join(xdpErr, tcErr, device.Close())
})

func (s *subject) checkKernel() Finding {
	var system unix.Utsname
	_ = unix.Uname(&system) // fails only for a bad pointer
	kernel := "Linux " + unix.ByteSliceToString(system.Release[:])
	switch {
	case s.agentErr == nil:
		return ok("%s runs the XDP program", kernel)
	case s.privileges != nil:
		return warn(kernel+" cannot be probed without privileges", "run `sudo xroce doctor "+s.name+"`")
	}
	if err := tryProgram(); err != nil {
		return fromError(Warn, err) // Programs run without attaching.
	}
	return ok("%s has every feature, and accepts the XDP program", kernel)
}

func (s *subject) checkAgent() Finding {
	switch status := &s.device.Status; {
	case s.agentErr == nil:
		return ok("process %d; contexts: %d, QPs: %d", status.AgentPID, len(status.Contexts), len(s.device.QPs))
	case !errors.Is(s.agentErr, client.ErrNoAgent):
		return fromError(Fail, s.agentErr)
	case s.survey.Xroce != 0:
		return fail("it has died, and left its program attached", "run `sudo xroce attach "+s.name+"` again, or `sudo xroce detach "+s.name+"`")
	case s.onSockets():
		return ok("one starts with the first program")
	}
	return warn("xroce is not attached, so programs run on sockets", "run `sudo xroce attach "+s.name+"`")
}
