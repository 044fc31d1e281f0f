package guest_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestGuest(t *testing.T) {
	bridge := testenv.StartBridge(t, 1, testenv.Options{})
	g := guest.Boot(t, guest.Options{Bridge: bridge})

	t.Run("output and status", func(t *testing.T) {
		got, err := g.Run(t.Context(), `echo "it's out"; echo err >&2; exit 3`)
		if want := (guest.Result{Stdout: "it's out\n", Stderr: "err\n", Status: 3}); got != want || err == nil {
			t.Errorf("got %+v, %v; want %+v and an error", got, err, want)
		}
	})

	t.Run("shared folder", func(t *testing.T) {
		_, err := g.Run(t.Context(), "printf text >$SHARE/note")
		must(t, err)
		if got, err := os.ReadFile(filepath.Join(g.Share, "note")); string(got) != "text" {
			t.Errorf("got %q, %v", got, err)
		}
	})

	t.Run("background job", func(t *testing.T) {
		job, err := g.Start("echo listening; sleep 1000")
		must(t, err)
		must(t, job.Await(t.Context(), "listening"))
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		if got, err := job.Wait(ctx); !errors.Is(err, context.Canceled) || got.Status != 137 {
			t.Errorf("got %+v, %v; want it killed", got, err)
		}
	})

	t.Run("Soft-RoCE", func(t *testing.T) {
		got, err := g.Run(t.Context(), "ibv_devinfo -d $RDMA_DEV; cat /sys/class/infiniband/rxe0/ports/1/gids/{$GID4,$GID6}")
		must(t, err)
		for _, want := range []string{"PORT_ACTIVE", "ffff:c000:0202", g.IPv6.StringExpanded()} {
			if !strings.Contains(got.Stdout, want) {
				t.Errorf("no %q in:\n%s", want, got.Stdout)
			}
		}
	})

	t.Run("network", func(t *testing.T) {
		host := bridge.Hosts[0]
		checkReach(t, g, host, host.IPv4)
		checkReach(t, g, host, host.IPv6)
	})
}

func checkReach(t *testing.T, g *guest.Guest, host *testenv.Host, addr netip.Addr) {
	const port, size = 4000, 100_000
	var listener *net.TCPListener
	must(t, host.Do(func() (err error) {
		listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(addr, port)))
		return err
	}))
	defer listener.Close()
	must(t, listener.SetDeadline(time.Now().Add(time.Minute)))
	_, err := g.Start(fmt.Sprintf("head -c %d /dev/zero >/dev/tcp/%s/%d", size, addr, port))
	must(t, err)
	conn, err := listener.Accept()
	must(t, err)
	defer conn.Close()
	if n, err := io.Copy(io.Discard, conn); n != size {
		t.Errorf("%s received %d bytes, %v", addr, n, err)
	}
}
