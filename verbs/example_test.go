package verbs_test

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/xroce/xroce/verbs"
)

// The examples run on one host, between QPs of one device. With two hosts, each
// would send the other its Endpoint and Region. must and check end the program
// on an error.

func Example() {
	dev := must(verbs.Open("", verbs.Options{}))
	defer dev.Close()
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(16))

	// The target offers memory, and then has nothing more to do.
	target := must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))
	offered := must(pd.Alloc(4096, verbs.LocalWrite|verbs.RemoteWrite))

	qp := must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))
	check(qp.Connect(target.Endpoint()))
	check(target.Connect(qp.Endpoint()))

	message := must(pd.Register([]byte("hello"), 0))
	must(qp.PostSend(verbs.SendWR{ID: 7, Op: verbs.Write, Local: message.Slice(0, 5), Remote: offered.Region().At(100)}))

	var done [16]verbs.Completion
	n := must(cq.Wait(context.Background(), done[:]))
	for _, c := range done[:n] {
		fmt.Println(c.Op, c.ID, c.Err())
	}
	fmt.Printf("%s\n", offered.Bytes()[100:105])
	// Output:
	// WRITE 7 <nil>
	// hello
}

func ExampleQP_PostRecv() {
	client, server := connectedPair()
	defer client.PD().Device().Close()

	buffer := must(server.PD().Alloc(64, verbs.LocalWrite))
	must(server.PostRecv(verbs.RecvWR{Local: buffer.Slice(0, 64)}))
	must(client.PostSend(verbs.SendWR{Op: verbs.SendImm, Inline: []byte("ping"), Imm: 42}))

	received := next(server.Config().RecvCQ)
	fmt.Printf("%s %d\n", buffer.Bytes()[:received.Len], received.Imm)
	// Output: ping 42
}

func ExampleQP_PostSend_atomic() {
	client, server := connectedPair()
	defer client.PD().Device().Close()
	counter := must(server.PD().Alloc(8, verbs.LocalWrite|verbs.RemoteAtomic)).Region()

	before := must(client.PD().Alloc(8, verbs.LocalWrite))
	for range 3 {
		must(client.PostSend(verbs.SendWR{Op: verbs.FetchAdd, Local: before.Slice(0, 8), Remote: counter.At(0), Operand: 10}))
		next(client.Config().SendCQ)
		fmt.Println(binary.NativeEndian.Uint64(before.Bytes()))
	}
	// Output:
	// 0
	// 10
	// 20
}

func ExampleWindow() {
	client, server := connectedPair()
	defer client.PD().Device().Close()
	mr := must(server.PD().Alloc(4096, verbs.LocalWrite|verbs.BindWindows))
	window := must(server.PD().NewWindow(verbs.Type2))
	must(server.PostSend(verbs.SendWR{Op: verbs.Bind, Bind: &verbs.Binding{
		Window: window, Key: window.NextKey(), MR: mr, Addr: mr.Addr(), Len: 64, Access: verbs.RemoteWrite,
	}}))
	next(server.Config().SendCQ)

	write := verbs.SendWR{Op: verbs.Write, Inline: []byte("lent"), Remote: window.Region().At(0)}
	must(client.PostSend(write))
	fmt.Println(next(client.Config().SendCQ).Status)

	check(window.Close())
	must(client.PostSend(write))
	refused := next(client.Config().SendCQ)
	fmt.Println(errors.Is(refused.Err(), verbs.ErrRemoteAccess), must(client.Query()).State)
	// Output:
	// success
	// true ERR
}

func ExampleQP_Join() {
	const qkey = 0x1234
	group := netip.MustParseAddr("239.1.2.3")
	dev := must(verbs.Open("", verbs.Options{}))
	defer dev.Close()
	pd, cq := must(dev.NewPD()), must(dev.NewCQ(16))
	qp := must(pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cq, RecvCQ: cq, QKey: qkey}))
	check(qp.Activate())
	check(qp.Join(group))

	buffer := must(pd.Alloc(verbs.GRHLen+64, verbs.LocalWrite))
	must(qp.PostRecv(verbs.RecvWR{Local: buffer.Slice(0, verbs.GRHLen+64)}))
	to := verbs.Destination{AH: must(pd.NewAH(verbs.Path{Peer: group})), QKey: qkey}
	must(qp.PostSend(verbs.SendWR{Op: verbs.Send, Flags: verbs.Unsignaled, Inline: []byte("anyone there?"), To: to}))

	received := next(cq)
	fmt.Printf("%s: %s\n", must(verbs.ReplyPath(buffer.Bytes())).Peer, buffer.Bytes()[verbs.GRHLen:received.Len])
	// Output: 192.0.2.1: anyone there?
}

func connectedPair() (a, b *verbs.QP) {
	dev := must(verbs.Open("", verbs.Options{}))
	newQP := func() *verbs.QP {
		return must(must(dev.NewPD()).NewQP(verbs.QPConfig{SendCQ: must(dev.NewCQ(16)), RecvCQ: must(dev.NewCQ(16))}))
	}
	a, b = newQP(), newQP()
	check(a.Connect(b.Endpoint()))
	check(b.Connect(a.Endpoint()))
	return a, b
}

func next(cq *verbs.CQ) verbs.Completion {
	var done [1]verbs.Completion
	must(cq.Wait(context.Background(), done[:]))
	return done[0]
}
