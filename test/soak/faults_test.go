//go:build full

package soak_test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
)

// A bridge's ports have no XDP program, so auto mode would come to this anyway.
var attachArgs = []string{"attach", "xr0", "--mode", "generic"}

// recovery is how long after a fault it may still explain a failure: neighbours
// take a while to be found again.
const recovery = 3 * time.Second

type moment struct{ atomic.Int64 }

func (m *moment) during(fault func() error) error {
	m.Store(math.MaxInt64)
	defer func() { m.Store(time.Now().UnixNano()) }()
	return fault()
}

func (m *moment) since(t time.Time) bool { return m.Load() > t.Add(-recovery).UnixNano() }

// flapped reports whether a link's fault can explain the failure of what began at t.
func flapped(t time.Time, a, b *host) bool { return a.linkFault.since(t) || b.linkFault.since(t) }

// excuseSetUp passes on an error of set-up, unless a fault explains it. Only new
// connections may suffer from the lack of an agent.
func excuseSetUp(err error, t time.Time, a, b *host) error {
	if err == nil || flapped(t, a, b) || a.agentFault.since(t) || b.agentFault.since(t) {
		time.Sleep(50 * time.Millisecond)
		return nil
	}
	return fmt.Errorf("connect %s to %s: %w", a.IPv4, b.IPv4, err)
}

func upTo(random *rand.Rand, d time.Duration) time.Duration {
	return time.Duration(random.Int64N(int64(d)))
}

// disturb is one round of faults.
func (s *soak) disturb(random *rand.Rand) error {
	if err := s.bridge.SetLoss([]float64{0.001, 0.01, 0.03}[random.IntN(3)]); err != nil {
		return err
	}
	time.Sleep(upTo(random, 2*time.Second))
	// Most flaps are shorter than a QP's patience.
	outage := upTo(random, []time.Duration{time.Second / 2, time.Second / 2, 5 * time.Second}[random.IntN(3)])
	h := s.hosts[random.IntN(hostCount)]
	if err := h.linkFault.during(func() error { return s.flap(h, outage) }); err != nil {
		return err
	}
	time.Sleep(upTo(random, 2*time.Second))
	h = s.hosts[steadyHosts+random.IntN(hostCount-steadyHosts)]
	return h.agentFault.during(func() error { return s.killAgent(h, upTo(random, time.Second)) })
}

func (s *soak) flap(h *host, outage time.Duration) error {
	s.count(flaps, 1)
	err := command(s.bridge.Switch, "ip", "link", "set", h.Port, "down")
	time.Sleep(outage)
	return errors.Join(err, command(s.bridge.Switch, "ip", "link", "set", h.Port, "up"))
}

func (s *soak) killAgent(h *host, outage time.Duration) error {
	s.count(agentKills, 1)
	status, err := askStatus(h)
	if err != nil {
		return err
	}
	if err := unix.Kill(status.AgentPID, unix.SIGKILL); err != nil {
		return err
	}
	for time.Sleep(outage); !xrocetest.Exited(status.AgentPID); {
		time.Sleep(10 * time.Millisecond)
	}
	// The supervisor restarts it after a second, so this sometimes races with that.
	return command(h.Namespace, xrocetest.Binary(s), attachArgs...)
}

// victimVariable holds an offer, and has the test program transfer to it until killed.
const victimVariable = "XROCE_SOAK_VICTIM"

func TestMain(m *testing.M) {
	if offer := os.Getenv(victimVariable); offer != "" {
		fmt.Fprint(os.Stderr, beVictim(offer))
		os.Exit(1)
	}
	os.Exit(m.Run())
}

func beVictim(offer string) error {
	_, end, err := xrocetest.TakeOffer(offer)
	if err != nil {
		return err
	}
	for err = json.NewEncoder(os.Stdout).Encode(end.Offer); err == nil; time.Sleep(time.Millisecond) {
		err = end.Transfer()
	}
	return err
}

// killApplication kills a process in the middle of transfers both ways.
func (s *soak) killApplication(random *rand.Rand) (err error) {
	began := time.Now()
	a, b := s.pick(random)
	end, err := xrocetest.NewEnd(a.device, a.IPv4)
	if err != nil {
		return excuseSetUp(err, began, a, b)
	}
	defer func() { err = errors.Join(err, end.Close()) }()
	offer, err := json.Marshal(end.Offer)
	self, selfErr := os.Executable()
	if err := errors.Join(err, selfErr); err != nil {
		return err
	}
	ctx, kill := context.WithCancel(context.Background())
	defer kill()
	var complaint strings.Builder
	victim := b.Command(ctx, "env", victimVariable+"="+string(offer), self)
	victim.Stderr = &complaint
	out, err := victim.StdoutPipe()
	if err != nil {
		return err
	}
	if err := victim.Start(); err != nil {
		return err
	}
	var peer xrocetest.Offer
	if err = json.NewDecoder(out).Decode(&peer); err == nil {
		err = end.Connect(peer)
	}
	if err != nil {
		kill()
		_ = victim.Wait()
		return excuseSetUp(fmt.Errorf("%w: %s", err, &complaint), began, a, b)
	}

	time.AfterFunc(upTo(random, time.Second), kill)
	for ; err == nil; time.Sleep(time.Millisecond) {
		err = end.Transfer()
	}
	early := ctx.Err() == nil
	kill()
	_ = victim.Wait()
	s.count(processKills, 1)
	if complaint.Len() > 0 && (!flapped(began, a, b) || !strings.Contains(complaint.String(), verbs.ErrRetryExceeded.Error())) {
		return fmt.Errorf("the application on %s failed by itself: %s", b.IPv4, &complaint)
	}
	if !errors.Is(err, verbs.ErrRetryExceeded) || early && !flapped(began, a, b) {
		return fmt.Errorf("the peer of the application on %s got: %w", b.IPv4, err)
	}
	return nil
}
