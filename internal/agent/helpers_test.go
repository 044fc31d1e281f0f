package agent_test

import (
	"errors"
	"net/netip"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

var addr = netip.MustParseAddr

// A program is a bare context, and the Watcher that remembers what it was told.
type program struct {
	driver.Control
	context driver.Context
	close   func() error

	mu      sync.Mutex
	port    driver.Port
	routes  map[driver.Ends]driver.Route
	removed bool
}

func tryOpen(t *testing.T, host *testenv.Host) (*program, error) {
	t.Helper()
	c := &program{routes: map[driver.Ends]driver.Route{}}
	if err := host.Do(func() (err error) {
		c.context, err = client.Open("")
		return err
	}); err != nil {
		return nil, err
	}
	c.Control = c.context.Control
	c.Watch(c)
	c.close = sync.OnceValue(func() error {
		return errors.Join(c.context.Wire.Close(), c.context.Local.Close(), c.context.Trains.Close(), c.context.Steered.Close(),
			c.context.Shared.Close(), c.context.State.Close(), c.Close())
	})
	t.Cleanup(func() { check(t, c.close()) })
	return c, nil
}

func open(t *testing.T, host *testenv.Host) *program {
	t.Helper()
	c, err := tryOpen(t, host)
	check(t, err)
	return c
}

func (c *program) PortChanged(port driver.Port)    { c.locked(func() { c.port = port }) }
func (c *program) RouteChanged(route driver.Route) { c.locked(func() { c.routes[route.Ends] = route }) }
func (c *program) Removed()                        { c.locked(func() { c.removed = true }) }

func (c *program) locked(f func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	f()
}

// await waits until what the program has been told satisfies holds.
func (c *program) await(t *testing.T, what string, holds func() bool) {
	t.Helper()
	xrocetest.Eventually(t, what, func() (ok bool) {
		c.locked(func() { ok = holds() })
		return ok
	})
}

func (c *program) resolve(t *testing.T, peer netip.Addr) driver.Route {
	t.Helper()
	route, err := c.Resolve(driver.Ends{Peer: peer})
	check(t, err)
	return route
}

// attached returns a pair whose host A has an agent.
func attached(t *testing.T, config agent.Config) (*testenv.Pair, *agent.Agent) {
	t.Helper()
	pair := testenv.StartPair(t, testenv.Options{})
	return pair, xrocetest.Attach(t, pair.A, config)
}

// start runs an agent that is expected to stop by itself.
func start(t *testing.T, host *testenv.Host, config agent.Config) (a *agent.Agent) {
	t.Helper()
	xrocetest.Do(t, host.Namespace, func() (err error) {
		a, err = agent.Start(config)
		return err
	})
	t.Cleanup(func() { _ = a.Close() })
	return a
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, words ...string) {
	t.Helper()
	for _, word := range words {
		if err == nil || !strings.Contains(err.Error(), word) {
			t.Errorf("got error %v, want one with %q", err, word)
		}
	}
}

func wantNoMemory(t *testing.T, err error, words ...string) {
	t.Helper()
	wantError(t, err, words...)
	if !errors.Is(err, unix.ENOMEM) {
		t.Errorf("got error %v, which is not ENOMEM", err)
	}
}

func awaitMode(t *testing.T, a *agent.Agent, mode string, replies bool, reason string) {
	t.Helper()
	xrocetest.Eventually(t, mode+" mode because of "+reason, func() bool {
		s := a.Status()
		return s.Mode == mode && s.XDPReplies == replies && strings.Contains(s.ModeReason, reason)
	})
}
