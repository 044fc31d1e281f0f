package client

import (
	"io"
	"testing"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/driver"
)

func TestASilentHostIsGreetedOnlySoOften(t *testing.T) {
	p, connectedAt := &prober{peers: map[driver.Ends]*probed{}}, mono.Now()
	greetAll := func() (peer *probed, sent int) {
		for range 3 * maxGreetings {
			if due := p.due(question{greet: true}); due != nil {
				peer, sent = due, sent+1
				peer.greetedAt = peer.greetedAt.Add(-probeInterval)
			}
		}
		return peer, sent
	}
	// The agent's own failures say nothing of the peer.
	for _, err := range []error{io.EOF, nil} {
		peer, sent := greetAll()
		if verdict := p.Identify(driver.Ends{}, connectedAt); sent != maxGreetings || verdict != driver.Unidentified {
			t.Fatalf("%d greetings, with the verdict %v", sent, verdict)
		}
		for range sent {
			peer.greeted(driver.Unidentified, err, connectedAt)
		}
	}
	if verdict := p.Identify(driver.Ends{}, connectedAt); verdict != driver.Foreign {
		t.Errorf("the verdict is %v", verdict)
	}
	if verdict := p.Identify(driver.Ends{}, connectedAt.Add(verdictLife)); verdict != driver.Unidentified {
		t.Errorf("a later connection gets the verdict %v", verdict)
	}
}
