package main

import (
	"cmp"
	"errors"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

const wrongPSNAtResponder = `^wrong PSN: the peer's first request had PSN \d+, but this QP expects \d+`

var faults = []struct {
	name, peer string
	// psn and qpn are the errors in what the responder is told, and in what the requester is.
	psn                  int32
	qpn                  verbs.QPN
	standard             bool
	op                   verbs.Op
	requester, responder string
}{
	{
		name: "PSN ahead", psn: -5000, standard: true, op: verbs.Write, responder: wrongPSNAtResponder,
		requester: `wrong PSN: the peer expects \d+, but this QP sends \d+, which is 5000 ahead`,
	},
	{name: "PSN ahead, with extensions", psn: -5000, op: verbs.Write, requester: `wrong PSN: .* 5000 ahead`, responder: wrongPSNAtResponder},
	{name: "PSN just ahead", psn: -1, op: verbs.Read, requester: `wrong PSN: .* 1 ahead`, responder: `the starting PSNs differ, or`},
	{name: "PSN behind", psn: 5000, standard: true, op: verbs.Write, requester: `wrong PSN: .* 5000 behind`, responder: wrongPSNAtResponder},
	{name: "QP number", qpn: 0x2000, op: verbs.Write, requester: `192.0.2.2 is up, but nothing comes from its QP 0x\w+: a QP number is wrong`},
	{
		name: "MTU", peer: narrowPeer, op: verbs.Write, responder: `short probes arrive, but not its requests`,
		requester: `not those with 4096 bytes of payload: a link on the path has too small an MTU`,
	},
	{name: "MTU, for a response", peer: narrowPeer, standard: true, op: verbs.Read, requester: `too small an MTU`},
	{name: "dead peer", peer: deadPeer, op: verbs.Write, requester: `no answer from ` + deadPeer + `, not even from its connection manager`},
}

func TestEachFaultHasItsOwnMessage(t *testing.T) {
	t.Parallel()
	hosts := faultyLab(t, 2).Hosts
	here, there := hosts[0], hosts[1]
	near, far := xrocetest.Open(t, here), xrocetest.Open(t, there)
	var requesters, responders []*verbs.QP
	for _, c := range faults {
		a, errA := xrocetest.NewEnd(near, here.IPv4)
		b, errB := xrocetest.NewEnd(far, netip.MustParseAddr(cmp.Or(c.peer, there.IPv4.String())))
		check(t, errors.Join(errA, errB))
		ofA, ofB := a.Offer, b.Offer
		ofA.PSN = ofA.PSN.Add(uint32(c.psn))
		ofB.QPN ^= c.qpn
		if c.standard {
			ofA.Extensions, ofB.Extensions = 0, 0
		}
		check(t, errors.Join(a.Connect(ofB), b.Connect(ofA)))
		post(t, a.QP, verbs.SendWR{Op: c.op, Local: verbs.Buffer{Addr: ofA.Region.Addr, Len: 10_000, Key: ofA.Region.Key}, Remote: a.Peer.At(0)})
		requesters, responders = append(requesters, a.QP), append(responders, b.QP)
	}

	var want []protocol.QPFailure
	for i, c := range faults {
		var info verbs.QPInfo
		xrocetest.Eventually(t, c.name, func() bool {
			info, _ = requesters[i].Query()
			return info.Err != nil
		})
		wantMatches(t, info.Err.Error(), `^retries exceeded: .*`+c.requester)
		if shown := statusOfQP(t, here, requesters[i]).Error; !errors.Is(info.Err, verbs.ErrRetryExceeded) || shown != info.Err.Error() {
			t.Errorf("%s: the QP has %#v, and xroce qp shows %q", c.name, info.Err, shown)
		}
		wantMatches(t, statusOfQP(t, there, responders[i]).Waiting, cmp.Or(c.responder, `\A\z`))
		want = append(want, protocol.QPFailure{QPN: requesters[i].Number(), Peer: info.Path.Peer, PeerQPN: info.PeerQPN, Error: info.Err.Error()})
		check(t, requesters[i].Close())
		if c.responder != "" {
			check(t, responders[i].Close()) // or the doctor would speak of it
		}
	}
	wantMatches(t, succeed(t, there, "doctor xr0"), `packets were for QP numbers that do not exist`)

	for _, exited := range []bool{false, true} {
		failed := parseLines[protocol.QPFailure](t, succeed(t, here, "qp --failed --json"))
		for _, w := range want {
			if len(failed) != len(want) || !slices.ContainsFunc(failed, func(f protocol.QPFailure) bool {
				return f.QPN == w.QPN && f.Peer == w.Peer && f.PeerQPN == w.PeerQPN && f.Error == w.Error && f.PID == os.Getpid() && f.Exited == exited
			}) {
				t.Fatalf("%+v is not among %+v", w, failed)
			}
		}
		check(t, near.Close())
	}
	wantMatches(t, succeed(t, here, "qp --failed"), `\[\d+\] \(gone\) +0x\w+ +RC +`+deadPeer+` 0x\w+ +retries exceeded: no answer`)
	wantMatches(t, succeed(t, there, "qp --failed"), `\Ano QP has failed\n\z`)
}

// Packets within a device are longer than its link's.
func TestAWrongQPNumberWithinADeviceIsNotBlamedOnTheMTU(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{MTU: 1500}).A
	xrocetest.Attach(t, host, xrocetest.Config(t, host))
	a, err := xrocetest.NewEnd(xrocetest.Open(t, host), host.IPv4)
	check(t, err)
	absent := a.Offer
	absent.QPN ^= 0x2000
	check(t, a.Connect(absent))
	post(t, a.QP, verbs.SendWR{Op: verbs.Write, Local: verbs.Buffer{Addr: absent.Region.Addr, Len: 10_000, Key: absent.Region.Key}, Remote: a.Peer.At(0)})
	xrocetest.Eventually(t, "the QP to fail", func() bool {
		info, _ := a.QP.Query()
		err = info.Err
		return err != nil
	})
	wantMatches(t, err.Error(), `nothing comes from its QP 0x\w+: a QP number is wrong`)
}

func TestPerfFitsItsMTUToThePath(t *testing.T) {
	t.Parallel()
	hosts := faultyLab(t, 2).Hosts
	for _, flags := range []string{"", "-R"} {
		server := startTool(t, hosts[1], nil, "perf write_bw -n 20 %s", flags)
		server.Await("Waiting for a client")
		wantMatches(t, succeed(t, hosts[0], "perf write_bw -n 20 --json "+flags+" "+narrowPeer), `"mtu":1024`)
		check(t, server.Wait())
	}
}

func TestFailuresOutlastAnAgentOnDemand(t *testing.T) {
	t.Parallel()
	pair, user := testenv.StartPair(t, testenv.Options{}), asUser("4000")
	xrocetest.Run(t, pair.B.Namespace, "nft", "add table inet test; add chain inet test in { type filter hook input priority 0; }; add rule inet test in udp dport 4791 drop")
	startTool(t, pair.B, user, "perf write_bw -u 12").Await("Waiting for a client")
	wantFailure(t, startTool(t, pair.A, user, "perf write_bw -u 12 %s", pair.B.IPv4), `retries exceeded: no answer from`)
	xrocetest.Eventually(t, "the agent's end", func() bool {
		return !strings.Contains(xrocetest.Run(t, pair.A.Namespace, "cat", "/proc/net/unix"), "@xroce/")
	})
	for host, want := range map[*testenv.Host]string{pair.A: `xr0 +xroce\[\d+\] \(gone\) .* 192.0.2.2 .*retries exceeded: no answer from`, pair.B: `\Ano QP has failed`} {
		list := startTool(t, host, user, "qp --failed")
		check(t, list.Wait())
		wantMatches(t, list.Stdout(), want)
	}
}
