package congestion_test

import (
	"log"
	"time"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/congestion"
)

// aimd adds a packet each round trip, and halves its window on a CNP or a loss.
type aimd struct{ window float64 }

func (c *aimd) Limits(time.Duration) congestion.Limits {
	return congestion.Limits{Window: int(c.window)}
}

func (c *aimd) Acked(_ time.Duration, ack congestion.Ack) {
	c.window += float64(ack.Packets) / c.window
}

func (c *aimd) Sent(time.Duration, int)        {}
func (c *aimd) Notified(time.Duration)         { c.window = max(c.window/2, 1) }
func (c *aimd) Lost(now time.Duration, _ bool) { c.Notified(now) }

func ExampleAlgorithm() {
	device, err := verbs.Open("eth0", verbs.Options{
		Congestion: func(congestion.Flow) congestion.Controller { return &aimd{window: 8} },
	})
	if err != nil {
		log.Fatal(err)
	}
	defer device.Close()
}
