package programs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// TestDevicesComeAndGo keeps one program, and its one listener, through it all.
func TestDevicesComeAndGo(t *testing.T) {
	host := testenv.StartPair(t, testenv.Options{}).A
	n := node{host, xrocetest.Attach(t, host, agent.Config{})}
	fifo := filepath.Join(t.TempDir(), "orders")
	if err := unix.Mkfifo(fifo, 0o600); err != nil {
		t.Fatal(err)
	}
	orders, err := os.OpenFile(fifo, os.O_RDWR, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer orders.Close()
	p := n.start(t, compile(t, "cc", "devices", "-libverbs", "-lrdmacm", "-pthread")+" "+fifo)
	var want strings.Builder
	connect := func(address, device string) {
		t.Helper()
		fmt.Fprintln(orders, address)
		fmt.Fprintln(&want, device)
		p.Await(want.String())
	}
	connect(host.IPv4.String(), "xroce_xr0")

	if err := n.agent.Close(); err != nil {
		t.Fatal(err)
	}
	xrocetest.IP(t, host.Namespace, "link add xr2 type veth peer name xr3", "address add 198.51.100.1/24 dev xr2",
		"link set xr2 up", "link set xr3 up")
	xrocetest.Attach(t, host, agent.Config{Interface: "xr2"})
	connect("198.51.100.1", "xroce_xr2")

	xrocetest.Attach(t, host, agent.Config{})
	connect(host.IPv4.String(), "xroce_xr0")
}
