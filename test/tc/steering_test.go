package tc_test

import (
	"fmt"
	"os/exec"
	"regexp"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// connectOrdinary returns a flow that has had a payload for ordinary memory.
func (p *peer) connectOrdinary() *flow {
	p.Ordinary = true
	f := p.connect()
	p.sendLone(f.writes(8, 8)[0])
	p.awaitAck(f.last())
	p.ResetCounts()
	return f
}

func TestSteeredTrains(t *testing.T) {
	l := startLab(t)
	l.eachIP(t, "what follows a train does not overtake it", func(p *peer) {
		const trains, each = 10, 6
		f := p.connectOrdinary()
		packets := f.writes(trains*each<<10, 1024)
		for rest := packets; len(rest) > 0; rest = rest[each:] {
			p.send(p.train(rest[:each-1]...))
			p.sendLone(rest[each-1])
		}
		p.awaitAck(f.last())
		p.wantPlaced(f, len(packets)<<10)
		p.WantCount(p.B, "rx_packets", len(packets))
		if steered := p.Counted(p.B, "steered"); steered < trains {
			p.Errorf("%d of %d trains were steered", steered, trains)
		}

		p.ResetCounts()
		p.sendLone(f.writes(8, 8)[0])
		p.awaitAck(f.last())
		p.WantCount(p.B, "steered", 0)
	})
	l.eachIP(t, "device memory is the hook's", func(p *peer) {
		f := p.connect()
		for range 2 {
			p.send(p.train(f.writes(8<<10, 1024)...))
			p.wantAck(f, wire.Ack, f.last())
		}
		p.WantCount(p.B, "steered", 0)
	})
	for _, damaged := range []int{0, 3} {
		l.eachIP(t, fmt.Sprint("packet ", damaged, " is damaged"), func(p *peer) {
			f := p.connectOrdinary()
			packets := f.writes(8<<10, 1024)
			train := p.train(packets...)
			train.segment(damaged)[500] ^= 1
			p.send(train)
			p.awaitCount("drop_out_of_sequence", len(packets)-damaged-1)
			p.WantCount(p.B, "drop_bad_icrc", 1)
			p.wantPlaced(f, max(damaged<<10, 8))
		})
	}
	// To a socket, which does not see the ID, one wrong ICRC in 65,536 looks like this.
	l.Once(t, "an ICRC that is right for another IPv4 ID", func(c *rig.Case) {
		p := l.newPeer(c)
		f := p.connectOrdinary()
		p.idStep = 2
		p.send(p.train(f.writes(8<<10, 1024)...))
		p.awaitCount("drop_bad_icrc", 7)
		c.WantCount(c.B, "steered", 1)
		p.wantPlaced(f, 1024)
	})
	l.eachIP(t, "no context is given another's packets", func(p *peer) {
		f := p.connectOrdinary()
		first := p.B
		p.B = rig.Open(p.T, first.Host, l.agent)
		g := p.connectOrdinary()
		p.B = first
		ours, theirs := f.writes(2<<10, 1024), g.writes(2<<10, 1024)
		p.ResetCounts()
		p.send(p.train(ours[0], ours[1], theirs[0], theirs[1]))
		p.awaitCount("placed_by_library", 4)
		p.WantCount(p.B, "steered", 0)
		p.wantPlaced(f, 2<<10)
		p.wantPlaced(g, 2<<10)
	})
}

func TestSteeringSocketTakesNothingSentToItsOwnPort(t *testing.T) {
	l := startLab(t)
	l.Once(t, "WRITE", func(c *rig.Case) {
		p := l.newPeer(c)
		f := p.connectOrdinary()
		ports := regexp.MustCompile(`UNCONN +(\d+) +\d+ +\*:(\d+)`)
		sockets := func() (found [][]string) {
			xrocetest.Do(c.T, c.B.Host.Namespace, func() error {
				out, err := exec.CommandContext(c.Context(), "ss", "-uln").Output()
				found = ports.FindAllStringSubmatch(string(out), -1)
				return err
			})
			return found
		}
		for _, socket := range sockets() {
			xrocetest.Run(c.T, l.bare.Namespace, "bash", "-c", fmt.Sprintf("echo past the hook >/dev/udp/%s/%s", c.B.IPv4, socket[2]))
		}
		p.sendLone(f.writes(8, 8)[0])
		p.awaitAck(f.last())
		after := sockets()
		for _, socket := range after {
			if socket[1] != "0" {
				c.Errorf("port %s holds %s bytes", socket[2], socket[1])
			}
		}
		if len(after) == 0 {
			c.Error("no context has a socket")
		}
	})
}

func TestHookKeepsTrainsThatNeverReachTheSocket(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{MTU: 1500})
	w := rig.OnPair(t, pair, loader.TC, loader.TC)
	xrocetest.Run(t, pair.B.Namespace, "nft", "add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c udp length > 2000 drop")
	w.Once(t, "WRITEs", func(c *rig.Case) {
		c.Ordinary = true
		c.Attr.Timeout = 14
		a, b := c.Connect(verbs.RC)
		seed.Fill(a.MR.Bytes())
		a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, 8), Remote: b.At(0)})
		for range 10 {
			a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, c.Size), Remote: b.At(0)})
		}
		b.Synchronize()
		c.Holds(b.MR.Bytes(), seed)
		if c.Counted(c.B, "steered") == 0 {
			c.Error("no train was steered")
		}
	})
}

// The bridge hides the peer's mode, and passes trains on whole.
func TestReliableSenderGivesUpTrainsThatAreLost(t *testing.T) {
	hosts := testenv.StartBridge(t, 2, testenv.Options{MTU: 1500}).Hosts
	w := &rig.World{A: rig.Attach(t, hosts[0], agent.Config{Mode: loader.TC}), B: rig.Attach(t, hosts[1], agent.Config{Mode: loader.Generic})}
	for _, op := range []verbs.Op{verbs.Write, verbs.Read} {
		w.Once(t, op.String(), func(c *rig.Case) {
			c.Attr.Timeout = 12
			asker, asked := c.Connect(verbs.RC)
			source, sink := asker, asked
			if op == verbs.Read {
				asker, asked = asked, asker
			}
			seed.Fill(source.MR.Bytes())
			c.Await("a message that loses nothing", func() bool {
				c.ResetCounts()
				asker.Do(verbs.SendWR{Op: op, Local: asker.MR.Slice(0, c.Size), Remote: asked.At(0)})
				return c.Counted(c.B, "drop_bad_length") == 0
			})
			c.Holds(sink.MR.Bytes(), seed)
		})
	}
}
