package cm

import (
	"testing"

	"github.com/xroce/xroce/internal/mono"
)

func TestEveryMessageIsCoveredByACompletion(t *testing.T) {
	var s signals
	now := mono.Now()
	completions, covered := 0, 0
	send := func(size int, closing bool) bool {
		messages := s.next(size, closing, now)
		completions += min(messages, 1)
		covered += messages
		return messages > 0
	}
	if !send(1, false) {
		t.Error("a lone message has no completion")
	}
	for range 3*signalEvery + 1 {
		send(1, false)
	}
	if completions != 4 {
		t.Errorf("a run drew %d completions", completions)
	}
	if !send(shortMessage+1, false) || !send(0, true) {
		t.Error("a long or a closing message has no completion")
	}
	if want := 3*signalEvery + 4; covered != want {
		t.Errorf("completions stand for %d messages of %d", covered, want)
	}
}

func TestOnlyAReaderThatLeavesAnswersToOthersYields(t *testing.T) {
	for calls, want := range map[string]bool{"r": false, "wrw": false, "wr": true, "wrr": true, "wryyr": false, "wryywr": true} {
		var h handoff
		for _, call := range calls {
			map[rune]func(){'r': h.read, 'w': h.wrote, 'y': func() { h.shouldYield() }}[call]()
		}
		if got := h.shouldYield(); got != want {
			t.Errorf("after %q, yielding is %v", calls, got)
		}
	}
}
