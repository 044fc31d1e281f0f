package programs

import (
	"context"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

// softRoCE is a node and a guest with Soft-RoCE, on one bridge.
type softRoCE struct {
	node
	guest  *guest.Guest
	bridge *testenv.Bridge
}

func startSoftRoCE(t *testing.T) softRoCE {
	t.Helper()
	bridge := testenv.StartBridge(t, 1, testenv.Options{})
	host := bridge.Hosts[0]
	return softRoCE{node{host, xrocetest.Attach(t, host, agent.Config{})}, guest.Boot(t, guest.Options{Bridge: bridge}), bridge}
}

// In a command, GID stands for the flag that picks the IPv4 address.
func onXroce(command string) string { return strings.ReplaceAll(command, "GID", "-x 0") }
func inGuest(command string) string { return strings.ReplaceAll(command, "GID", "-x $GID4") }

// exchange runs each with xroce as the client and as the server.
func (s softRoCE) exchange(t *testing.T, exchanges ...exchange) {
	for _, e := range exchanges {
		t.Run(e.name()+"/xroce is client", func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
			defer cancel()
			e := e.fill(s.guest.IPv4)
			server, err := s.guest.Start(inGuest(e.server))
			if err != nil {
				t.Fatal(err)
			}
			defer server.Kill()
			if _, err := s.guest.Run(ctx, "until ss -Hltn | grep -q . || rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done"); err != nil {
				t.Fatal(err, server.Result())
			}
			requireMatch(t, e.want, s.run(t, onXroce(e.client)))
			if _, err := server.Wait(ctx); err != nil {
				t.Fatal(err)
			}
		})
		t.Run(e.name()+"/xroce is server", func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
			defer cancel()
			e := e.fill(s.IPv4)
			server := s.serve(t, onXroce(e.server))
			client, err := s.guest.Run(ctx, inGuest(e.client))
			if err != nil {
				t.Fatal(err, server.Stdout(), server.Stderr())
			}
			requireMatch(t, e.want, client.Stdout)
			if err := server.Wait(); err != nil {
				t.Fatal(err)
			}
		})
	}
}

func TestWithSoftRoCE(t *testing.T) {
	s := startSoftRoCE(t)
	s.exchange(t,
		exchange{server: "rping -s -V -C 10 -S 5000 -p PORT -a SERVER", client: "rping -c -V -v -C 10 -S 5000 -p PORT -a SERVER", want: "rdma-ping-9: "},
		perftest("read_bw", "-u 18 -n 20 GID", "65536"),
	)
	s.standardThroughout(t)
}
