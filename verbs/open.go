package verbs

import (
	"io"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/roce"
	"github.com/xroce/xroce/verbs/congestion"
)

// Options adjust Open. The zero value is the default.
type Options struct {
	// Congestion, if set, takes the place of the interface's default algorithm.
	Congestion congestion.Algorithm
}

// Open makes a context on an interface of the calling thread's network
// namespace. The name "" picks the only interface that has an agent.
func Open(name string, options Options) (*Device, error) {
	context, err := client.Open(name)
	if err != nil {
		return nil, err
	}
	d, err := newDevice(roce.New(context))
	if err == nil {
		d.SetCongestion(options.Congestion)
	}
	return d, err
}

// Devices returns the names of the interfaces that have an agent.
func Devices() ([]string, error) { return client.List() }

func init() {
	provider.Front = func(p provider.Device) (io.Closer, error) { return newDevice(p) }
}
