package loss_test

import (
	"math/rand/v2"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// world is two processes that last for all runs. Each run has its own QPs.
type world struct {
	link                  link
	ends                  [2]*end
	runs, wraps, requests int
	// sprays gives each QP several paths.
	sprays bool
}

// A link joins the ends, on a clock of its own.
type link interface {
	// misbehave draws the faults of a run.
	misbehave(t *testing.T, seed uint64, random *rand.Rand)
	// timeout draws an ACK timeout that the link never outlasts seven times.
	timeout(random *rand.Rand) uint8
	// pass lets time go by, and reports whether a run that has taken so many steps may go on.
	pass(step time.Duration, steps int) bool
}

type end struct {
	*rig.Node
	// local is for the end's own work requests, and exposed for its peer's. Each has
	// an MR of device memory and one of ordinary memory.
	local, exposed [2]*verbs.MR
}

const (
	localSize   = 2 << 20
	exposedSize = 256 << 10
	allRights   = verbs.LocalWrite | verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic |
		verbs.RemoteFlushGlobal | verbs.BindWindows
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newWorld(link link, nodes [2]*rig.Node) *world {
	w := &world{link: link}
	for i, node := range nodes {
		e := &end{Node: node}
		both := func(size int, access verbs.Access) [2]*verbs.MR {
			return [2]*verbs.MR{must(e.PD.Alloc(size, access)), must(e.PD.Register(make([]byte, size), access))}
		}
		e.local, e.exposed = both(localSize, verbs.LocalWrite), both(exposedSize, allRights)
		w.ends[i] = e
	}
	return w
}

// run sends work both ways at once.
func (w *world) run(t *testing.T, seed uint64) {
	w.runs++
	random := rand.New(rand.NewPCG(seed, 1))
	w.link.misbehave(t, seed, random)
	flows := w.connect(t, random)
	for steps := 0; ; steps++ {
		if first, second := flows[0].step(), flows[1].step(); first && second {
			break
		}
		if !w.link.pass(20*time.Microsecond, steps) {
			t.Fatalf("stuck with %d of %d and %d of %d requests complete",
				flows[0].completed, len(flows[0].jobs), flows[1].completed, len(flows[1].jobs))
		}
	}
	// Whatever is still on the link must change nothing.
	w.link.pass(10*time.Millisecond, 0)
	for _, f := range flows {
		f.verify()
		w.requests += len(f.jobs)
		if must(f.sender.Query()).SendPSN < f.firstPSN {
			w.wraps++
		}
	}
}

// connect joins the ends by RC, with or without SRQs, or by two XRC connections.
func (w *world) connect(t *testing.T, random *rand.Rand) (flows [2]*flow) {
	const (
		plain = iota
		shared
		xrc
	)
	kind := max(plain, random.IntN(4)-1)
	closing := func(object interface{ Close() error }) { t.Cleanup(func() { check(t, object.Close()) }) }
	for i := range flows {
		flows[i] = newFlow(t, random, w.ends[i], w.ends[1-i])
		flows[i].mayInvalidate = kind != xrc // an XRC target cannot bind a window
		flows[i].sendCQ, flows[i].recvCQ = must(w.ends[i].NewCQ(256)), must(w.ends[1-i].NewCQ(256))
		closing(flows[i].sendCQ)
		closing(flows[i].recvCQ)
	}
	for i, e := range w.ends {
		out, in := flows[i], flows[1-i]
		config := verbs.QPConfig{SendCQ: out.sendCQ, RecvCQ: in.recvCQ, SendDepth: 1 + random.IntN(48)}
		if w.sprays {
			config.Paths = 2 + random.IntN(verbs.MaxPaths-1)
		}
		srqConfig := verbs.SRQConfig{}
		if kind == xrc {
			config.Type, config.Domain = verbs.XRCInitiator, must(e.NewXRCDomain())
			srqConfig.Domain, srqConfig.CQ = config.Domain, in.recvCQ
			closing(config.Domain)
		}
		if kind != plain {
			config.SRQ = must(e.PD.NewSRQ(srqConfig))
			in.postRecv, in.srq = config.SRQ.PostRecv, config.SRQ.Number()
			closing(config.SRQ)
		}
		out.sender = must(e.PD.NewQP(config))
		closing(out.sender)
		if in.receiver = out.sender; kind == xrc {
			in.receiver = must(e.PD.NewQP(verbs.QPConfig{Type: verbs.XRCTarget, Domain: config.Domain}))
			closing(in.receiver)
		}
		if kind == plain {
			in.postRecv = in.receiver.PostRecv
		}
	}

	attr := verbs.Attr{
		MTU: wire.MinMTU << random.IntN(5), MaxReads: 1 + random.IntN(verbs.MaxReads),
		Timeout: w.link.timeout(random), Retries: 7, RNRRetries: 7, MinRNRTimer: uint8(1 + random.IntN(8)),
	}
	attr.MaxPeerReads = attr.MaxReads
	attr.Extensions = []verbs.Extensions{0, 0, verbs.Selective, verbs.Bundles, verbs.AllExtensions}[random.IntN(5)]
	if w.sprays {
		attr.Extensions |= verbs.Selective
		attr.Path.FlowLabel = 1 + random.Uint32N(0xfffff) // so that the seed picks the routes
	}
	// Some agree on theirs only once work is under way.
	byHand := random.IntN(6) == 0
	ipv6 := random.IntN(2) == 0
	for i, f := range flows {
		if attr.Path.Peer = f.to.IPv4; ipv6 {
			attr.Path.Peer = f.to.IPv6
		}
		attr.SendPSN, attr.RecvPSN = f.firstPSN, flows[1-i].firstPSN
		attr.PeerQPN = f.receiver.Number()
		bringUp(t, f.sender, attr, byHand)
		if kind == xrc {
			attr.PeerQPN = flows[1-i].sender.Number()
			bringUp(t, flows[1-i].receiver, attr, byHand)
		}
	}
	for _, f := range flows {
		f.lendWindow()
	}
	for _, f := range flows {
		f.plan(attr.MTU)
	}
	return flows
}

func bringUp(t *testing.T, qp *verbs.QP, attr verbs.Attr, byHand bool) {
	const (
		path      = verbs.AttrState | verbs.AttrPath | verbs.AttrMTU | verbs.AttrPeerQPN | verbs.AttrRecvPSN | verbs.AttrExtensions
		responder = verbs.AttrMaxPeerReads | verbs.AttrMinRNRTimer
		requester = verbs.AttrState | verbs.AttrSendPSN | verbs.AttrTimeout | verbs.AttrRetries |
			verbs.AttrRNRRetries | verbs.AttrMaxReads
	)
	check(t, qp.Init())
	mask := path | responder
	if qp.Config().Type == verbs.XRCInitiator {
		mask = path
	}
	if byHand {
		mask &^= verbs.AttrExtensions
	}
	attr.State = verbs.ReadyToReceive
	check(t, qp.Modify(attr, mask))
	if qp.Config().Type != verbs.XRCTarget {
		attr.State = verbs.ReadyToSend
		check(t, qp.Modify(attr, requester))
	}
}
