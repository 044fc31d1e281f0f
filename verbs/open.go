package verbs

import (
	"io"

	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/iwarp/host"
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/roce"
	"github.com/xroce/xroce/verbs/congestion"
)

// Options adjust Open. The zero value is the default.
type Options struct {
	// Congestion, if set, takes the place of the interface's default algorithm.
	Congestion congestion.Algorithm
	// IWARP opens the interface as an iWARP device, whose QPs cm.OpenIWARP connects.
	IWARP bool
}

// Open makes a context on an interface of the calling thread's network
// namespace. The name "" picks the only attached one or, with none, the first of Devices.
// Where nothing is attached it needs no privilege, and runs this program's executable
// again as the user's agent, which gets as far as initialising packages.
func Open(name string, options Options) (*Device, error) {
	if options.IWARP {
		p, err := host.Open(name)
		if err != nil {
			return nil, err
		}
		return newDevice(p)
	}
	context, err := ondemand.Open(name)
	if err != nil {
		return nil, err
	}
	d, err := newDevice(roce.New(context))
	if err == nil {
		d.SetCongestion(options.Congestion)
	}
	return d, err
}

// Devices returns the names of the attached interfaces or, with none, of all that are
// up and have an address: the default route's first, and the loopback last.
func Devices() ([]string, error) {
	names, _, err := ondemand.Devices()
	return names, err
}

func init() {
	provider.Front = func(p provider.Device) (io.Closer, error) { return newDevice(p) }
}
