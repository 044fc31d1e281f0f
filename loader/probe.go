package loader

import (
	"errors"
	"fmt"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"
)

// ErrOldKernel matches the error for a kernel that lacks something that attaching needs.
var ErrOldKernel = errors.New("attaching needs Linux 6.1 or later, but programs run without attaching: use `xroce run` as it is")

func oldKernel(feature, since string, cause error) error {
	return fmt.Errorf("this kernel lacks %s (Linux %s: %w); %w", feature, since, cause, ErrOldKernel)
}

// Probe reports what this process or this kernel lacks to run a device. It
// changes nothing.
func Probe() error {
	if err := CheckPrivileges(); err != nil {
		return err
	}
	return probeKernel(requirements)
}

// CheckPrivileges reports the capabilities that this thread lacks to attach or detach.
func CheckPrivileges() error {
	var sets [2]unix.CapUserData
	if err := unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]); err != nil {
		return fmt.Errorf("read capabilities: %w", err)
	}
	has := func(capability int) bool { return sets[capability/32].Effective&(1<<(capability%32)) != 0 }
	var missing []string
	for _, need := range []struct {
		name string
		met  bool
	}{
		{"CAP_NET_ADMIN", has(unix.CAP_NET_ADMIN)},
		{"CAP_NET_RAW", has(unix.CAP_NET_RAW)},
		{"CAP_BPF", has(unix.CAP_BPF) || has(unix.CAP_SYS_ADMIN)},
		{"CAP_PERFMON", has(unix.CAP_PERFMON) || has(unix.CAP_SYS_ADMIN)},
	} {
		if !need.met {
			missing = append(missing, need.name)
		}
	}
	if len(missing) > 0 {
		return fmt.Errorf("this takes privileges that the process lacks (%s); run it as root, with sudo", strings.Join(missing, ", "))
	}
	return nil
}

type requirement struct {
	feature, since string
	probe          func() error
}

var requirements = []requirement{
	{"XDP", "4.8", func() error { return features.HaveProgramType(ebpf.XDP) }},
	{"BPF ring buffers", "5.8", func() error { return features.HaveMapType(ebpf.RingBuf) }},
	{"BPF dynamic pointers", "5.19", func() error { return features.HaveProgramHelper(ebpf.XDP, asm.FnRingbufReserveDynptr) }},
}

// explainRefusal allows for a verifier older than any that the program is written for,
// which no probe tells apart.
func explainRefusal(err error) error {
	if _, refused := errors.AsType[*ebpf.VerifierError](err); refused {
		return fmt.Errorf("%w; %w", err, ErrOldKernel)
	}
	return err
}

func probeKernel(requirements []requirement) error {
	for _, r := range requirements {
		switch err := r.probe(); {
		case errors.Is(err, unix.EPERM):
			return fmt.Errorf("the kernel denies %s to this process, as it does in a user namespace or an unprivileged container; run xroce as the host's root", r.feature)
		case errors.Is(err, ebpf.ErrNotSupported), errors.Is(err, unix.ENOSYS):
			return oldKernel(r.feature, r.since, err)
		case err != nil:
			return fmt.Errorf("probe the kernel for %s: %w", r.feature, err)
		}
	}
	return nil
}
