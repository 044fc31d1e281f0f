package doctor

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestOffloadsOfANIC(t *testing.T) {
	on := map[string]bool{"rx-lro": true, "rx-gro-hw": true, "rx-vlan-hw-parse": true}
	if got := judgeOffloads("eth0", on, false); got.Verdict != Warn || got.Remedy != "run `ethtool -K eth0 lro off rx-gro-hw off`" {
		t.Errorf("without VLANs: %+v", got)
	}
	if got := judgeOffloads("eth0", on, true); !strings.Contains(got.Remedy, "rxvlan off") {
		t.Errorf("with VLANs: %+v", got)
	}
}

func TestAnotherRDMADevice(t *testing.T) {
	class := t.TempDir()
	dir := filepath.Join(class, "rxe0/ports/1/gid_attrs/ndevs")
	if err := os.MkdirAll(dir, 0o700); err != nil {
		t.Fatal(err)
	}
	if err := os.WriteFile(dir+"/0", []byte("eth0\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	if got := findOtherRDMA(class, "eth0"); got.Verdict != Warn || !strings.Contains(got.Remedy, "rdma link delete rxe0") {
		t.Errorf("on its interface: %+v", got)
	}
	if got := findOtherRDMA(class, "eth1"); got.Verdict != OK {
		t.Errorf("on another: %+v", got)
	}
}
