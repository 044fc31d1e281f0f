package cm_test

import (
	"io"
	"syscall"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs/cm"
)

func bridgedSides(t *testing.T) (bridge *testenv.Bridge, sides [2]*side) {
	bridge = testenv.StartBridge(t, 2, testenv.Options{})
	for i, host := range bridge.Hosts {
		sides[i] = openSide(t, host, xrocetest.Attach(t, host, agent.Config{}))
	}
	return bridge, sides
}

func TestCloseReportsLostData(t *testing.T) {
	t.Parallel() // it waits for the retries to run out
	bridge, sides := bridgedSides(t)
	wantError(t, sides[0].SetStreamOutage(0), syscall.EINVAL)
	check(t, sides[0].SetStreamOutage(time.Second))
	var streams [2]*cm.Stream
	for i := range streams {
		var peer *cm.Stream
		streams[i], peer = streamPair(t, sides[0], sides[1])
		check(t, peer.CloseWrite())
		must(io.ReadAll(streams[i]))(t)
	}
	check(t, bridge.SetLoss(1))
	for _, s := range streams {
		must(s.Write([]byte("never delivered")))(t)
	}
	wantError(t, streams[0].Close(), syscall.ETIMEDOUT)
	wantError(t, sides[0].Close(), syscall.ETIMEDOUT)
}

func TestClosingASharedDeviceLeavesStreamsAlone(t *testing.T) {
	a, b := startSides(t)
	client, server := streamPair(t, a, b)
	for _, s := range []*side{a, b} {
		check(t, must(s.Device(s.net.Interface))(t).Close())
	}
	echoThrough(t, client, server, 1<<20)
}

func TestClosedStreamsGiveTheirMemoryBack(t *testing.T) { closeStreams(t, 50) }

func closeStreams(t *testing.T, count int) {
	a, b := startSides(t)
	held := func() int { return b.agent.Status().Contexts[0].DeviceMemory >> 20 }
	before := held()
	var streams []*cm.Stream
	for range count {
		client, server := streamPair(t, a, b)
		streams = append(streams, client, server)
	}
	most := held()
	if most < count {
		t.Fatalf("%d streams hold only %d MiB", count, most)
	}
	for _, s := range streams {
		check(t, s.Close())
	}
	xrocetest.Eventually(t, "the memory to be given back", func() bool { return held() == before })
	t.Logf("with %d streams the server held %d MiB, and afterwards %d", count, most, held())
}
