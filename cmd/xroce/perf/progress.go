package perf

import (
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/schollz/progressbar/v3"
)

const (
	// A size that takes less than progressInterval shows no bar at all.
	progressInterval = 250 * time.Millisecond
	progressSteps    = 1000
)

// progress draws a bar from a goroutine of its own, so that no loop waits for the terminal.
type progress struct {
	// messages is how far the first lane has got. The loops write it.
	messages atomic.Int64
}

// show draws one size's bar until stop is called, which erases it.
func (p *progress) show(terminal io.Writer, o Options, size int) (stop func()) {
	p.messages.Store(0)
	start, done := time.Now(), make(chan struct{})
	fraction := func() float64 {
		if o.Duration > 0 {
			return float64(time.Since(start)) / float64(o.Duration)
		}
		return float64(p.messages.Load()) / float64(o.Iterations)
	}
	var drawing sync.WaitGroup
	drawing.Go(func() {
		bar := progressbar.NewOptions(progressSteps, progressbar.OptionSetWriter(terminal),
			progressbar.OptionSetDescription(fmt.Sprintf(" %d bytes", size)))
		for ticks := time.Tick(progressInterval); ; {
			// A terminal that cannot be written to is no reason to end the test.
			select {
			case <-ticks:
				_ = bar.Set(min(int(fraction()*progressSteps), progressSteps-1))
			case <-done:
				_ = bar.Clear()
				return
			}
		}
	})
	return func() {
		close(done)
		drawing.Wait()
	}
}

// noteProgress publishes how far the running round has got.
func (s *session) noteProgress() {
	messages := s.receiver.count / s.lanes
	if s.posts() {
		messages = s.sender.lanes[0].completed
	}
	s.progress.messages.Store(int64(s.firstOfRound + messages))
}
