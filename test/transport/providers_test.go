package transport_test

import (
	"slices"
	"syscall"
	"testing"

	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// A sharedTest runs on both providers.
type sharedTest struct {
	name string
	run  func(*testing.T, *rig.World)
	// roce is the link for that provider.
	roce func(*testing.T) *rig.World
	// onlyRoCE names the cases that need what iWARP lacks, such as device memory or the
	// outcome of a WRITE, or that look at a simulated link.
	onlyRoCE []string
}

var shared = []sharedTest{
	{"Sizes", testSizes, rig.Veth, nil},
	{"WorkRequests", testWorkRequests, rig.Simulated, []string{"inline data", "a place in the queue", "keep to their depth"}},
	{"Windows", testWindows, rig.Simulated, []string{"may carry its key", "a peer cannot invalidate"}},
	{"OnlyItsOwnQPInvalidatesAWindow", testOnlyItsOwnQPInvalidatesAWindow, rig.Simulated, nil},
	{"BadBinds", testBadBinds, rig.Simulated, nil},
	{"Registration", testRegistration, rig.Simulated, []string{"what XDP accepted", "cancels a READ"}},
	{"OnDemand", testOnDemand, rig.Simulated, []string{"ATOMIC WRITE", "a long WRITE", "UC "}},
	{"MemoryThatLeavesItsMR", testMemoryThatLeavesItsMR, rig.Simulated, []string{"ATOMIC WRITE", "of U", "of XRC"}},
	{"FailureAndFlush", testFailureAndFlush, rig.Simulated, []string{"R_Key", "receive's L_Key", "under its READ"}},
	{"CQ", testCQ, rig.Simulated, nil},
	{"SRQ", testSRQ, rig.Simulated, []string{"every service", "interleave", "that it held"}},
	{"Blocking", testBlocking, rig.Veth, []string{"extended"}},
	{"GoroutinesShareADevice", testGoroutinesShareADevice, rig.Veth, []string{"extended"}},
	{"ManyQPsLoseNothing", testManyQPsLoseNothing, rig.Veth, []string{"device"}},
	{"PortEvents", testPortEvents, rig.Veth, nil},
	{"ArmedCQDoesNotAllocate", testArmedCQDoesNotAllocate, rig.VethApart, nil},
	{"PostAndPollDoNotAllocate", testPostAndPollDoNotAllocate, rig.VethApart, []string{"extended"}},
}

func TestBothProviders(t *testing.T) { onBothProviders(t, shared...) }

func onBothProviders(t *testing.T, tests ...sharedTest) {
	for _, test := range tests {
		t.Run(test.name+"/RoCE", func(t *testing.T) { test.run(t, test.roce(t)) })
		t.Run(test.name+"/iWARP", func(t *testing.T) {
			test.run(t, rig.IWARP(t, testenv.Options{MTU: 1500}, cm.IWARPOptions{}).Without(test.onlyRoCE...))
		})
	}
}

// rcOps returns the dataOps that the world's RC has.
func rcOps(w *rig.World) []verbs.Op {
	return slices.DeleteFunc(slices.Clone(dataOps[verbs.RC]), func(op verbs.Op) bool { return w.IWARP() && op == verbs.SendImm })
}

// testSizes goes around a TCP segment, an FPDU, a system call and a socket's buffer.
func testSizes(t *testing.T, w *rig.World) {
	moves := func(sizes ...int) func(*rig.Case) {
		return func(c *rig.Case) {
			c.Size = slices.Max(sizes) + page
			a, b := c.Connect(verbs.RC)
			for _, size := range sizes {
				for _, op := range rcOps(w) {
					move(c, a, b, op, size)
				}
			}
		}
	}
	w.Each(t, "short", moves(0, 1, 2, 3, 4, 1379, 1381, 1449, 2047, 2048, 32<<10-1, 32<<10, 32<<10+1))
	w.Once(t, "long", moves(256<<10+3, 4<<20+2))
}

// Each has FPDUs of its own shape.
func TestIWARPFramings(t *testing.T) {
	t.Run("no CRC", func(t *testing.T) { testSizes(t, rig.IWARP(t, testenv.Options{}, cm.IWARPOptions{NoCRC: true})) })
	t.Run("odd MSS", func(t *testing.T) { testSizes(t, rig.IWARP(t, testenv.Options{MTU: 1499}, cm.IWARPOptions{})) })
}

func TestWhatIWARPLacks(t *testing.T) {
	rig.IWARP(t, testenv.Options{}, cm.IWARPOptions{}).Once(t, "is refused", func(c *rig.Case) {
		a, b := c.NewEnds(verbs.RC)
		c.Is("connecting with no CM", a.Connect(b.Endpoint()), verbs.ErrInvalid)
		c.Join(a, b)
		for _, op := range []verbs.Op{verbs.SendImm, verbs.AtomicWrite, verbs.Flush} {
			c.Is(op.String(), failure(a.PostSend(verbs.SendWR{Op: op, Local: a.MR.Slice(0, 8)})), verbs.ErrInvalid)
		}
		for _, kind := range []verbs.QPType{verbs.UC, verbs.UD, verbs.XRCInitiator} {
			c.Is(kind.String(), failure(c.A.PD.NewQP(verbs.QPConfig{Type: kind, SendCQ: a.SendCQ, RecvCQ: a.RecvCQ})), syscall.EOPNOTSUPP)
		}
		c.Is("an AH", failure(c.A.PD.NewAH(verbs.Path{Peer: c.B.IPv4})), syscall.EOPNOTSUPP)
		c.Is("a UD listener", failure(c.A.CM.ListenUD(":0")), syscall.EOPNOTSUPP)
		want := rig.Simulated(c.T).A.Limits()
		want.MaxGroups, want.MaxGroupMembers = 0, 0
		if got := c.A.Limits(); got != want {
			c.Errorf("the limits are %+v, want RoCE's %+v", got, want)
		}
	})
}
