package transport_test

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/decode"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// countICRCs reads a capture, which may still be growing.
func countICRCs(path string) (right, wrong int) {
	text, _ := os.ReadFile(path)
	decoder, err := decode.New(bytes.NewReader(text))
	for err == nil {
		var packets []decode.Packet
		packets, err = decoder.Next()
		for i := range packets {
			if ok, known := packets[i].ICRC(); ok && known {
				right++
			} else {
				wrong++
			}
		}
	}
	return right, wrong
}

func TestSegmentedTrainsAreOrdinaryRoCE(t *testing.T) {
	w := rig.Veth(t)
	for _, n := range []*rig.Node{w.A, w.B} {
		xrocetest.Run(t, n.Host.Namespace, "ethtool", "-K", n.Host.Interface, "tx", "off")
	}
	path := filepath.Join(t.TempDir(), "trains.pcap")
	// Whatever hook an end has, a capture there sees what it sends as trains.
	capture := xrocetest.Start(t, w.A.Host.Namespace, "dumpcap", "-P", "-B", "16", "-f", "udp port 4791 and ether src "+w.A.Host.MAC.String(), "-i", w.A.Host.Interface, "-w", path)
	capture.Await("File: ")
	const size, each = 40 << 10, 40
	sent := 0
	for _, ipv6 := range []bool{false, true} {
		w.Once(t, rig.Variant{IPv6: ipv6}.String(), func(c *rig.Case) {
			c.IPv6 = ipv6
			a, b := c.Connect(verbs.RC)
			move(c, a, b, verbs.Write, size)
			move(c, b, a, verbs.Read, size)
			a, b = c.Connect(verbs.UC)
			move(c, a, b, verbs.Send, size)
			// A burst's first packets may leave alone.
			sent += 3 * each / 2
			c.Await("the capture", func() bool { right, wrong := countICRCs(path); return right+wrong >= sent })
		})
	}
	if err := capture.Signal(syscall.SIGTERM); err != nil || capture.Wait() != nil {
		t.Fatal(err, capture.Stderr())
	}
	right, wrong := countICRCs(path)
	if wrong > 0 {
		t.Errorf("%d ICRCs are wrong, and %d right", wrong, right)
	}
	tshark := exec.CommandContext(t.Context(), "tshark", "-r", path, "-o", "ip.check_checksum:TRUE", "-o", "udp.check_checksum:TRUE",
		"--disable-protocol", "rpcordma", "--disable-protocol", "infiniband.eoib", "-Y", "infiniband.invariant.crc && !_ws.expert")
	if sound := strings.Count(string(rig.Must(tshark.Output())), "\n"); sound != right {
		t.Errorf("tshark finds %d of %d packets sound", sound, right)
	}
}
