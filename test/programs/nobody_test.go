package programs

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

var asNobody = []string{"--reuid=65534", "--regid=65534", "--clear-groups"}

// A bareHost has nothing attached, and runs its programs as nobody.
type bareHost struct{ *testenv.Host }

func (h bareHost) start(t *testing.T, command string) *xrocetest.Process {
	t.Helper()
	return xrocetest.Start(t, h.Namespace, "setpriv", slices.Concat(asNobody, []string{xroce, "run", "--"}, strings.Fields(command))...)
}

func (h bareHost) run(t *testing.T, command string) string {
	t.Helper()
	p := h.start(t, command)
	if err := p.Wait(); err != nil {
		t.Fatalf("%s: %v", command, err)
	}
	return p.Stdout()
}

// exchangeAsNobody tries each client until its server listens. One that fails any later
// takes its server with it.
func exchangeAsNobody(t *testing.T, client, server bareHost, exchanges ...exchange) {
	for _, e := range exchanges {
		t.Run(e.name(), func(t *testing.T) {
			e := e.fill(server.IPv4)
			serving := server.start(t, e.server)
			var p *xrocetest.Process
			xrocetest.Eventually(t, "the client to succeed", func() bool {
				p = client.start(t, e.client)
				err := p.Wait()
				if err != nil && xrocetest.Exited(serving.Pid) {
					t.Fatalf("client: %v\nserver: %v", err, serving.Wait())
				}
				return err == nil
			})
			if err := serving.Wait(); err != nil {
				t.Fatalf("server: %v", err)
			}
			requireMatch(t, e.want, p.Stdout())
		})
	}
}

func TestAsNobody(t *testing.T) {
	h := bareHost{testenv.StartPair(t, testenv.Options{}).A}
	requireMatch(t, `xroce_xr0\s+[0-9a-f]{16}\s+xroce_lo\s+000000fffe000001`, h.run(t, "ibv_devices"))
	requireMatch(t, `(?s)CA 'xroce_lo'.*State: Active`, h.run(t, "/usr/sbin/ibstat xroce_lo"))
	if sockets := xrocetest.Run(t, h.Namespace, "cat", "/proc/net/unix"); strings.Contains(sockets, "@xroce") {
		t.Fatalf("listing has started an agent:\n%s", sockets)
	}
	h.run(t, compile(t, "cc", "childless", "-libverbs"))

	// The host's root has the files of the same UID.
	xrocetest.Run(t, h.Namespace, xroce, "run", "true")
	xrocetest.Run(t, h.Namespace, "setpriv", append(asNobody, "unshare", "--map-root-user", xroce, "run", "ibv_devinfo")...)

	script := filepath.Join(prefix, "test.sh")
	const text = "#!/bin/sh -e\nrping -s -C 5 &\nuntil rping -c -v -V -C 5 -a 127.0.0.1; do sleep 0.1; done\nwait $!\n"
	if err := os.WriteFile(script, []byte(text), 0o755); err != nil {
		t.Fatal(err)
	}
	requireMatch(t, "rdma-ping-4: ", h.run(t, script))
}
