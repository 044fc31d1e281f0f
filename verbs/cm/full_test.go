//go:build full

package cm_test

import (
	"io"
	"testing"
	"time"

	"github.com/xroce/xroce/verbs/cm"
)

func TestStreamOutlivesAnOutage(t *testing.T) {
	t.Parallel()
	bridge, sides := bridgedSides(t)
	client, server := streamPair(t, sides[0], sides[1])
	const message = "sent into the outage"
	check(t, bridge.SetLoss(1))
	for _, s := range []*cm.Stream{client, server} {
		must(s.Write([]byte(message)))(t)
	}
	time.Sleep(30 * time.Second)
	check(t, bridge.SetLoss(0))
	for _, s := range []*cm.Stream{client, server} {
		check(t, s.SetReadDeadline(time.Now().Add(20*time.Second)))
		got := make([]byte, len(message))
		if must(io.ReadFull(s, got))(t); string(got) != message {
			t.Errorf("read %q", got)
		}
	}
}

func TestThousandClosedStreamsGiveTheirMemoryBack(t *testing.T) { closeStreams(t, 1000) }
