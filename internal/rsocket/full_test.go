//go:build full

package rsocket

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/xrocetest"
)

func TestKeepAliveFindsAVanishedHost(t *testing.T) {
	a, b := startSides(t)
	client, _ := a.connect(t, b.listen(t))
	xrocetest.IP(t, b.net.Namespace, "address flush dev "+b.net.Interface)
	setOption(t, client, keepIdle, 1)
	setOption(t, client, keepAlive, 1)
	awaitEvents(t, client, Failed)
	_, err := client.Recv(make([]byte, 1))
	wantError(t, err, unix.ETIMEDOUT)
}

func TestFinishFindsAVanishedHost(t *testing.T) {
	a, b := startSides(t)
	client, _ := a.connect(t, b.listen(t))
	xrocetest.IP(t, b.net.Namespace, "address flush dev "+b.net.Interface)
	if client.Unanswered() || client.Finish() == 0 {
		t.Fatal("it does not wait for the peer")
	}
	awaitEvents(t, client, Delivered)
	if !client.Unanswered() {
		t.Error("it takes the end for delivered")
	}
}
