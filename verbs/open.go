package verbs

import "github.com/xroce/xroce/internal/control"

// Options adjust Open. The zero value is the default.
type Options struct{}

// Open makes a context on an interface of the calling thread's network
// namespace. The name "" picks the only interface that has an agent.
func Open(name string, _ Options) (*Device, error) {
	context, err := control.Open(name)
	if err != nil {
		return nil, err
	}
	return NewDevice(context)
}

// Devices returns the names of the interfaces that have an agent.
func Devices() ([]string, error) { return control.List() }
