package transport_test

import (
	"bytes"
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/simnet"
	"github.com/xroce/xroce/verbs"
)

func useEveryOpcode(c *rig.Case, service verbs.QPType, size int) {
	a, b := c.Connect(service)
	for _, op := range dataOps[service] {
		move(c, a, b, op, size)
	}
	if service == verbs.UC || service == verbs.UD {
		return
	}
	for _, op := range []verbs.Op{verbs.CompareSwap, verbs.FetchAdd, verbs.AtomicWrite} {
		reach(a, op, b.At(0), verbs.Success)
	}
	a.Do(verbs.SendWR{Op: verbs.Flush, FlushScope: verbs.FlushGlobal, FlushLen: 8, Remote: b.At(0)})
	a.Post(verbs.SendWR{Op: verbs.SendInvalidate, Local: a.MR.Slice(0, size)})
	c.Settle() // for an RNR NAK
	b.Recv(0, 0, size)
	a.Sent(0, verbs.Success)
}

func TestTsharkUnderstandsEveryOpcode(t *testing.T) {
	var capture bytes.Buffer
	var want []string
	writer, seen := pcapgo.NewWriter(&capture), map[wire.Opcode]bool{}
	if err := writer.WriteFileHeader(1<<16, layers.LinkTypeEthernet); err != nil {
		t.Fatal(err)
	}
	rig.Simulated(t).Each(t, "traffic", func(c *rig.Case) {
		c.Net.Tap = func(_ *simnet.Host, frame []byte) bool {
			var p wire.Packet
			c.Check(p.Parse(frame))
			seen[p.Opcode] = true
			want = append(want, fmt.Sprintf("%d\t%d\t", p.Opcode, p.PSN))
			c.Check(writer.WritePacket(gopacket.CaptureInfo{CaptureLength: len(frame), Length: len(frame)}, frame))
			return true
		}
		for _, service := range rig.Services {
			for _, size := range []int{0, 101, 2101} {
				useEveryOpcode(c, service, size)
			}
		}
	})
	for code := range wire.OpcodeSelectiveAck {
		if operation := code.Layout().Operation; operation != wire.Undefined && operation != wire.CNP && !seen[code] {
			t.Errorf("no %s was sent", code)
		}
	}

	// RoCEv2 sends no UDP checksum, and two of the guesses at what a payload is trip over an empty one.
	tshark := exec.CommandContext(t.Context(), "tshark", "-r-", "-o", "ip.check_checksum:TRUE",
		"-o", "udp.ignore_ipv6_zero_checksum:TRUE", "--disable-protocol", "rpcordma", "--disable-protocol", "infiniband.eoib",
		"-T", "fields", "-e", "infiniband.bth.opcode", "-e", "infiniband.bth.psn", "-e", "_ws.expert.message")
	tshark.Stdin = &capture
	lines := strings.Split(strings.TrimSuffix(string(rig.Must(tshark.Output())), "\n"), "\n")
	if len(lines) != len(want) {
		t.Fatalf("tshark saw %d packets of %d", len(lines), len(want))
	}
	for i, line := range lines {
		if line != want[i] {
			t.Errorf("packet %d: tshark says %q, want %q", i+1, line, want[i])
		}
	}
}
