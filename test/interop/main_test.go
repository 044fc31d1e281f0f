// Package interop tests xroce against Linux Soft-RoCE and the stock RDMA tools,
// which run in a virtual machine.
package interop

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

// lab is a host with an xroce device and a guest with Soft-RoCE, on one bridge.
type lab struct {
	bridge *testenv.Bridge
	host   *testenv.Host
	agent  *agent.Agent
	guest  *guest.Guest
}

// startLab boots a guest, which takes some seconds: give each lab many cases.
func startLab(t *testing.T) lab {
	t.Helper()
	return startLabWith(t, agent.Config{})
}

func startLabWith(t *testing.T, config agent.Config) lab {
	t.Helper()
	bridge := testenv.StartBridge(t, 1, testenv.Options{})
	host := bridge.Hosts[0]
	return lab{bridge, host, xrocetest.Attach(t, host, config), guest.Boot(t, guest.Options{Bridge: bridge, Lifetime: 15 * time.Minute})}
}

// patiently returns a context that ends only if a case hangs.
func patiently(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	t.Cleanup(cancel)
	return ctx
}

// startInGuest starts a command that lasts no longer than the test.
func (l lab) startInGuest(t *testing.T, command string) *guest.Job {
	t.Helper()
	job, err := l.guest.Start(command)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(job.Kill)
	return job
}

// startXroce starts the xroce command on the host, with arguments split at spaces.
func (l lab) startXroce(t *testing.T, args string) *xrocetest.Process {
	t.Helper()
	return xrocetest.Start(t, l.host.Namespace, xrocetest.Binary(t), strings.Fields(args)...)
}
