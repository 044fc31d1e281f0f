//go:build full

// Package soak_test runs every service between eight hosts while packets are lost,
// links flap, and applications and agents are killed. `make soak` runs it for long.
package soak_test

import (
	"context"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

var (
	duration = flag.Duration("duration", 15*time.Second, "how long to soak")
	seed     = flag.Uint64("seed", 1, "the start of the random choices")
)

const (
	hostCount = 8
	// The first hosts keep their agents throughout, so that a leak there would show.
	steadyHosts     = 4
	flowsPerService = 2
)

var services = []verbs.QPType{verbs.RC, verbs.XRCInitiator, verbs.UC, verbs.UD}

// A soak is the network, and a tally of what has happened on it.
type soak struct {
	*testing.T
	bridge *testenv.Bridge
	hosts  []*host

	mu    sync.Mutex
	tally map[string]int
}

type host struct {
	*testenv.Host
	device *verbs.Device
	// These are the ends of the host's last faults, or far ahead during one.
	linkFault, agentFault moment
}

func (s *soak) count(what string, n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tally[what] += n
}

func (s *soak) pick(random *rand.Rand) (a, b *host) {
	i := random.IntN(hostCount)
	return s.hosts[i], s.hosts[(i+1+random.IntN(hostCount-1))%hostCount]
}

func TestSoak(t *testing.T) {
	s := &soak{T: t, bridge: testenv.StartBridge(t, hostCount, testenv.Options{}), tally: map[string]int{}}
	for _, h := range s.bridge.Hosts {
		xrocetest.Run(t, h.Namespace, xrocetest.Binary(t), attachArgs...)
		s.hosts = append(s.hosts, &host{Host: h, device: xrocetest.Open(t, h)})
	}
	// Memory is measured at rest, once the first part has warmed everything up.
	s.run(*duration/5, *seed)
	before := s.measure()
	s.run(*duration-*duration/5, ^*seed)
	after := s.measure()

	lost, err := s.bridge.Lost()
	if err != nil {
		t.Fatal(err)
	}
	s.count(packetsLost, int(lost))
	for _, what := range tallied() {
		if t.Logf("%12d %s", s.tally[what], what); s.tally[what] == 0 && what != brokenByFlap {
			t.Errorf("there were no %s", what)
		}
	}
	t.Logf("at rest after a fifth of the time: %+v", before)
	t.Logf("at rest at the end:                %+v", after)
	if after.HeapKiB > before.HeapKiB+16<<10 || after.AgentKiB > before.AgentKiB+16<<10 ||
		after.DeviceKiB > before.DeviceKiB+32<<10 || after.Descriptors > before.Descriptors+4 || after.Goroutines > before.Goroutines+2*hostCount {
		t.Error("memory is not flat")
	}
}

// The rest of the tally.
const (
	bytesChecked = "bytes checked"
	atomics      = "atomics checked"
	packetsLost  = "packets dropped by the bridge"
	flaps        = "link flaps"
	brokenByFlap = "connections broken by a flap"
	agentKills   = "agents killed"
	processKills = "applications killed"
)

func messages(service verbs.QPType) string { return service.String() + " messages" }

func tallied() (all []string) {
	for _, service := range services {
		all = append(all, messages(service))
	}
	return append(all, bytesChecked, atomics, packetsLost, flaps, brokenByFlap, agentKills, processKills)
}

// run repeats every activity, each at least once, until the time is up or one fails.
func (s *soak) run(d time.Duration, seed uint64) {
	ctx, cancel := context.WithTimeout(s.Context(), d)
	defer cancel()
	activities := []func(*rand.Rand) error{s.disturb, s.killApplication}
	for range flowsPerService {
		for _, service := range services {
			activities = append(activities, func(random *rand.Rand) error { return s.runConnection(random, service) })
		}
	}
	var running sync.WaitGroup
	for i, activity := range activities {
		running.Go(func() {
			random := rand.New(rand.NewPCG(seed, uint64(i)))
			for more := true; more; more = ctx.Err() == nil {
				if err := activity(random); err != nil {
					s.Error(err)
					cancel()
				}
			}
		})
	}
	if running.Wait(); s.Failed() {
		s.FailNow()
	}
}

// footprint is this process's, but for the largest steady agent and the largest context.
type footprint struct{ HeapKiB, Descriptors, Goroutines, AgentKiB, DeviceKiB int }

func (s *soak) measure() (f footprint) {
	for i, h := range s.hosts {
		var status protocol.Status
		xrocetest.Eventually(s, "the dead to be reclaimed", func() bool {
			status = s.status(h)
			return len(status.Contexts) == 1
		})
		f.DeviceKiB = max(f.DeviceKiB, status.Contexts[0].DeviceMemory>>10)
		if i < steadyHosts {
			kib, err := xrocetest.AnonymousKiB(status.AgentPID)
			if err != nil {
				s.Fatal(err)
			}
			f.AgentKiB = max(f.AgentKiB, kib)
		}
	}
	f.HeapKiB, f.Goroutines = xrocetest.LiveHeap()>>10, runtime.NumGoroutine()
	f.Descriptors = xrocetest.Descriptors(s, os.Getpid())
	return f
}

func (s *soak) status(h *host) protocol.Status {
	status, err := askStatus(h)
	if err != nil {
		s.Fatal(err)
	}
	return status
}

func askStatus(h *host) (status protocol.Status, err error) {
	err = h.Do(func() error {
		status, err = client.Ask("", protocol.GetStatus)
		return err
	})
	return status, err
}

func command(ns *testenv.Namespace, name string, args ...string) error {
	ctx, cancel := context.WithTimeout(context.Background(), xrocetest.Patience)
	defer cancel()
	if out, err := ns.Command(ctx, name, args...).CombinedOutput(); err != nil {
		return fmt.Errorf("%s %s: %w: %s", name, strings.Join(args, " "), err, out)
	}
	return nil
}
