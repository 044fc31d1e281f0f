package loader

import (
	"errors"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

func TestProbeNamesWhatIsMissing(t *testing.T) {
	failing := func(err error) error {
		return probeKernel([]requirement{{"widgets", "6.9", func() error { return err }}})
	}
	if err := failing(ebpf.ErrNotSupported); !errors.Is(err, ErrOldKernel) || !strings.Contains(err.Error(), "widgets (Linux 6.9") ||
		!strings.Contains(err.Error(), "programs run without attaching") {
		t.Errorf("a missing feature gave %v", err)
	}
	if err := failing(unix.EPERM); err == nil || errors.Is(err, ErrOldKernel) || !strings.Contains(err.Error(), "root") {
		t.Errorf("a denied feature gave %v", err)
	}
}
