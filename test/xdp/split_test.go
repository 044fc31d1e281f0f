package xdp_test

import (
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/fabric"
)

// Some drivers leave a frame's headers in its fragments, as mlx5 does at a large MTU.
func TestHeadersMayLieInFragments(t *testing.T) {
	w := rig.VethIn(t, loader.Native)
	for name, ipv6 := range map[string]bool{"IPv4": false, "IPv6": true} {
		w.Once(t, name, func(c *rig.Case) {
			c.IPv6 = ipv6
			p := probeAttached(c)
			pause := fabric.PauseFrame(3, 0)
			verdict, _, err := p.run(pause[:], ipAt)
			if errors.Is(err, unix.EINVAL) {
				c.Skip("a test run can split a short frame only from Linux 6.18")
			}
			c.Check(err)
			p.wantVerdict(verdict, link.Pass)
			c.WantCount(c.B, "pause_frames", 1)

			ask := func(h wire.Header, payload []byte, linear int) (answer wire.Packet) {
				frame := p.frame(h, payload)
				verdict, out, err := p.run(frame, min(linear, len(frame)))
				c.Check(err)
				if verdict != link.Reply || answer.Parse(out) != nil || !answer.ICRCOK || answer.PSN != h.PSN {
					c.Fatalf("%v with %d bytes in the first buffer: verdict %v and frame % x", h.Opcode, linear, verdict, out)
				}
				c.Untouched(out[p.udpAt()+8+wire.PacketLen(answer.Opcode, len(answer.Payload))+wire.ICRCLen:])
				return answer
			}
			const length = 256
			for linear := ipAt; linear < 128; linear++ {
				seed := pattern.Seed(linear)
				ask(p.header(0x0a, length), message(seed, length), linear)
				p.wantData(ask(p.header(0x0c, length), nil, linear).Payload, seed, length)
			}
		})
	}
}
