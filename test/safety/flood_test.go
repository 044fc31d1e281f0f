package safety_test

import (
	"bytes"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
)

func frameTo(host *testenv.Host, source netip.Addr, h wire.Header, payload []byte) []byte {
	envelope := wire.Envelope{SourceMAC: wire.MAC{2, 5: 0xee}, DestMAC: wire.MAC(host.MAC), Source: source, Dest: host.IPv4, HopLimit: 64}
	template := envelope.Template()
	h.PKey, h.MigReq = wire.DefaultPKey, true
	return template.Frame(&h, payload)
}

// startTCP connects the hosts, and returns a step that has some bytes echoed.
func startTCP(t *testing.T, pair *testenv.Pair) (step func() error) {
	var listener net.Listener
	var client net.Conn
	xrocetest.Do(t, pair.B.Namespace, func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(pair.B.IPv4, 0).String())
		return err
	})
	defer listener.Close()
	xrocetest.Do(t, pair.A.Namespace, func() (err error) {
		client, err = net.Dial("tcp", listener.Addr().String())
		return err
	})
	server := rig.Must(listener.Accept())
	go func() { _, _ = io.Copy(server, server) }()
	t.Cleanup(func() { check(t, errors.Join(client.Close(), server.Close())) })
	sent, got := bytes.Repeat([]byte("ordinary traffic"), 1000), make([]byte, 16000)
	return func() error {
		_ = client.SetDeadline(time.Now().Add(xrocetest.Patience)) // the connection is open
		_, err := client.Write(sent)
		if _, readErr := io.ReadFull(client, got); err != nil || readErr != nil || bytes.Equal(got, sent) {
			return errors.Join(err, readErr)
		}
		return errors.New("TCP has delivered other bytes")
	}
}

// A flood ends at whichever of these comes first.
const (
	floodFrames = 100_000
	floodTime   = 2 * time.Second
)

func flood(sender link.Link, frame func(i int) []byte) {
	end := time.Now().Add(floodTime)
	for i := 0; i < floodFrames && time.Now().Before(end); sender.Flush() {
		for range sender.Room() {
			sender.Queue(copy(sender.Frame(), frame(i)))
			i++
		}
	}
}

func connectionRequest(host *testenv.Host, source netip.Addr, port uint16, i int) []byte {
	request := mad.Message{
		Kind: mad.REQ, Transaction: uint64(i), LocalID: mad.CommID(i + 1), Service: mad.SpaceTCP.Service(port), GUID: 1,
		Offer:    mad.Offer{QPN: wire.QPN(i + 2), Terms: mad.Terms{MTU: 1024, PKey: wire.DefaultPKey}},
		LocalGID: source, RemoteGID: host.IPv4, LocalTimeout: 20, RemoteTimeout: 20, MaxResends: 15,
		Private: mad.IPHeader{Source: netip.AddrPortFrom(source, 9), Dest: host.IPv4}.Prepend(nil),
	}.Encode()
	return frameTo(host, source, wire.Header{Opcode: 0x64, DestQPN: wire.ManagementQPN, SourceQPN: wire.ManagementQPN, QKey: mad.QKey}, request[:])
}

// What the connection manager answers a second, and at once, to requests that it has no use for.
const answerRate, answerBurst = 2000, 256

func TestFloods(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	_, agent := xrocetest.AttachPair(t, pair)
	a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	established, _ := connect(t, a, b, patient)
	_, idle := connect(t, a, b, patient)
	listen(t, pair.B, ":7471")
	var socket *os.File
	xrocetest.Do(t, pair.A.Namespace, func() (err error) {
		socket, err = link.BindPacket(pair.A.Index)
		return err
	})
	sender := link.NewPacket(socket)
	defer sender.Close()

	expected, peer := rig.Must(idle.Query()).RecvPSN, pair.A.IPv4
	write := func(source netip.Addr, qpn wire.QPN, i int) []byte {
		return frameTo(pair.B, source, wire.Header{Opcode: 0x0a, DestQPN: qpn, PSN: expected.Add(uint32(1000 + i)), AckReq: true, Length: 8}, make([]byte, 8))
	}
	absent := func(i int) netip.Addr { return netip.AddrFrom4([4]byte{192, 0, 2, byte(100 + i%64)}) }
	for _, c := range []struct {
		name, counter string
		answered      bool
		frame         func(i int) []byte
	}{
		{"wrong ICRC", "drop_bad_icrc", false, func(i int) []byte {
			frame := write(peer, idle.Number(), i)
			frame[len(frame)-1]++
			return frame
		}},
		{"unknown QPs", "drop_unknown_qp", false, func(i int) []byte {
			if i%2 == 0 { // in a context that exists, and so has a socket to count it
				return write(peer, idle.Number()+wire.QPN(1+i%1000), i)
			}
			return write(peer, wire.QPN(1<<20+i*41), i)
		}},
		{"a stranger", "drop_wrong_peer", false, func(i int) []byte { return write(absent(i), idle.Number(), i) }},
		{"guessed PSNs", "drop_out_of_sequence", false, func(i int) []byte { return write(peer, idle.Number(), i) }},
		{"requests to a closed port", "passed_to_library", true, func(i int) []byte { return connectionRequest(pair.B, peer, 9, i) }},
		{"requests to an open port", "passed_to_library", true, func(i int) []byte { return connectionRequest(pair.B, peer, 7471, i) }},
		{"requests from nobody", "passed_to_library", true, func(i int) []byte { return connectionRequest(pair.B, absent(i), 9, i) }},
	} {
		t.Run(c.name, func(t *testing.T) {
			began, heap, before := time.Now(), xrocetest.LiveHeap(), rig.Must(agent.Counters())
			rdma, tcp := startTraffic(t, established.count), startTraffic(t, startTCP(t, pair))
			rdma.flows(t)
			steps := [2]int64{rdma.steps.Load(), tcp.steps.Load()}
			flood(sender, c.frame)
			if rdma.steps.Load() == steps[0] || tcp.steps.Load() == steps[1] {
				t.Error("the other traffic stood still")
			}
			check(t, errors.Join(rdma.stop(), tcp.stop()))

			after := rig.Must(agent.Counters())
			rose := func(name string) int { return int(after[name] - before[name]) }
			answers, allowed := rose("tx_packets")-int(rdma.steps.Load())-rose("duplicate_requests"), 1
			if c.answered {
				allowed = answerBurst + int(answerRate*time.Since(began).Seconds())
			}
			grown := xrocetest.LiveHeap() - heap
			t.Logf("%d frames in %v drew %d answers and cost %d KiB; %s rose by %d",
				rose("rx_packets"), time.Since(began).Round(time.Millisecond), answers, grown>>10, c.counter, rose(c.counter))
			if rose(c.counter) < 2000 || answers > allowed || grown > 16<<20 {
				t.Errorf("want 2000 counted, %d answers at most, and 16 MiB at most", allowed)
			}
		})
	}
	if stats := agent.CMStats(); stats.Throttled == 0 || stats.Deferred == 0 {
		t.Errorf("the requests never met the connection manager's limits: %+v", stats)
	}
}
