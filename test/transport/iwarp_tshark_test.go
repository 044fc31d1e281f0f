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
	iwarp "github.com/xroce/xroce/internal/iwarp/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// decodeIWARP counts the FPDUs of a capture, which may still be growing, whose CRC is right.
func decodeIWARP(path string) (good map[iwarp.Opcode]int, flows []*decode.TCPFlow) {
	text, _ := os.ReadFile(path)
	decoder, err := decode.New(bytes.NewReader(text))
	if err != nil {
		return nil, nil
	}
	good = map[iwarp.Opcode]int{}
	decoder.OnIWARP(func(m *decode.Message) {
		if m.Checked && !m.BadCRC && m.Fault == nil {
			good[m.Header.Opcode]++
		}
	})
	for err == nil {
		_, err = decoder.Next()
	}
	return good, decoder.Summary().TCPFlows
}

func TestTsharkUnderstandsIWARP(t *testing.T) {
	rig.IWARP(t, testenv.Options{MTU: 1500}, cm.IWARPOptions{}).Once(t, "every opcode", func(c *rig.Case) {
		// The capture then has the segments that a wire would.
		for _, n := range []*rig.Node{c.A, c.B} {
			xrocetest.IP(c.T, n.Host.Namespace, "link set "+n.Host.Interface+" gso_max_segs 1")
		}
		path := filepath.Join(c.TempDir(), "iwarp.pcap")
		capture := xrocetest.Start(c.T, c.A.Host.Namespace, "dumpcap", "-P", "-B", "16", "-f", "tcp", "-i", c.A.Host.Interface, "-w", path)
		capture.Await("File: ")

		a, b := c.Connect(verbs.RC)
		for _, size := range []int{0, 5, 1379, 3001, 40000} {
			for _, op := range []verbs.Op{verbs.Send, verbs.Write, verbs.WriteImm, verbs.Read} {
				move(c, a, b, op, size)
			}
		}
		for _, flags := range []verbs.SendFlags{0, verbs.Solicited} {
			for _, op := range []verbs.Op{verbs.Send, verbs.SendInvalidate, verbs.WriteImm} {
				b.Recv(0, 0, 0)
				a.Do(verbs.SendWR{Op: op, Flags: flags, Remote: b.Bind(b.NewWindow(verbs.Type2), 0, 8, verbs.RemoteWrite).At(0)})
			}
		}
		reach(a, verbs.FetchAdd, b.At(0), verbs.Success)
		reach(a, verbs.CompareSwap, b.At(0), verbs.Success)
		reach(a, verbs.Read, verbs.Remote{}, verbs.ErrRemoteAccess)
		c.Await("the capture to end", func() bool { good, _ := decodeIWARP(path); return good[iwarp.Terminate] > 0 })
		c.Check(capture.Signal(syscall.SIGTERM))
		c.Check(capture.Wait())

		good, flows := decodeIWARP(path)
		fpdus := 0
		for opcode := iwarp.Write; opcode <= iwarp.AtomicResponse; opcode++ {
			if fpdus += good[opcode]; good[opcode] == 0 {
				c.Errorf("xroce decode finds no %s", opcode)
			}
		}
		if len(flows) != 2 || flows[0].FPDUs+flows[1].FPDUs != fpdus {
			c.Errorf("%d FPDUs are good, of %+v", fpdus, flows)
		}
		// That heuristic takes any short SEND for a broken RPC, from siw too.
		text := string(rig.Must(exec.Command("tshark", "-r", path, "-V", "--disable-protocol", "rpcordma").Output()))
		if checked := strings.Count(text, "(Good CRC32)"); checked != fpdus || strings.Contains(text, "Malformed") || strings.Contains(text, "Expert Info (Error") {
			c.Errorf("tshark finds %d of %d CRCs right, or something malformed", checked, fpdus)
		}
	})
}
