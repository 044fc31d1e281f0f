package cm_test

import (
	"context"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func orExit[T any](value T, err error) T {
	exitIf(err)
	return value
}

func exitIf(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// Anything that takes a net.Conn or a net.Listener runs over RDMA.
func ExampleHost_DialStream() {
	host := orExit(cm.Open())
	defer host.Close()

	listener := orExit(host.ListenStream(":8080"))
	go func() {
		_ = http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello over RDMA") }))
	}()

	client := http.Client{Transport: &http.Transport{
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) { return host.DialStream(ctx, address) },
	}}
	response := orExit(client.Get("http://127.0.0.1:8080"))
	defer response.Body.Close()
	fmt.Printf("%s", orExit(io.ReadAll(response.Body)))
}

// A client connects a QP of its own, and SENDs a message.
func ExampleHost_Dial() {
	ctx := context.Background()
	host := orExit(cm.Open())
	defer host.Close()
	newQP := func(device *verbs.Device) (*verbs.QP, *verbs.CQ) {
		cq := orExit(device.NewCQ(16))
		return orExit(orExit(device.NewPD()).NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq})), cq
	}
	listener := orExit(host.Listen(":7471"))

	go func() {
		qp, _ := newQP(orExit(host.DeviceFor(ctx, "127.0.0.1:7471")))
		orExit(host.Dial(ctx, "127.0.0.1:7471", qp, cm.Options{}))
		orExit(qp.PostSend(verbs.SendWR{Op: verbs.Send, Inline: []byte("hello")}))
	}()

	request := orExit(listener.Accept(ctx))
	qp, cq := newQP(orExit(request.Device()))
	inbox := orExit(qp.PD().Alloc(64, verbs.LocalWrite))
	exitIf(qp.Init()) // the peer may send at once, so the receive goes first
	orExit(qp.PostRecv(verbs.RecvWR{Local: inbox.Slice(0, 64)}))
	defer orExit(request.Accept(ctx, qp, cm.Options{})).Close()

	var done [1]verbs.Completion
	orExit(cq.Wait(ctx, done[:]))
	exitIf(done[0].Err())
	fmt.Printf("%s\n", inbox.Bytes()[:done[0].Len])
}

// An event loop takes a connection step by step, here to a port with no listener.
func ExampleChannel() {
	host := orExit(cm.Open())
	defer host.Close()
	channel := orExit(cm.NewChannel())
	defer channel.Close()
	id := orExit(host.NewID(channel, cm.TCP, verbs.RC))
	defer id.Close()

	exitIf(id.ResolveAddr(netip.AddrPort{}, netip.MustParseAddrPort("127.0.0.1:9"), 0))
	for {
		switch event := orExit(channel.Wait(context.Background())); event.Type {
		case cm.EventAddrResolved:
			exitIf(id.ResolveRoute())
		case cm.EventRouteResolved:
			device := orExit(host.Device(id.Interface()))
			cq := orExit(device.NewCQ(16))
			exitIf(id.SetQP(orExit(orExit(device.NewPD()).NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))))
			exitIf(id.Connect(nil))
		default:
			fmt.Printf("%s: %v\n", event.Type, event.Err)
			return
		}
	}
}
