package loader

import (
	"fmt"
	"slices"
)

// Mode is where the XDP program runs.
type Mode int

const (
	// Auto is Native wherever that gives a working device, and Generic elsewhere.
	Auto Mode = iota
	// Native runs the program in the driver.
	Native
	// Generic runs it after the kernel has built a socket buffer, on any interface.
	Generic
)

var modeNames = []string{Auto: "auto", Native: "native", Generic: "generic"}

func (m Mode) String() string { return modeNames[m] }

// ParseMode is the inverse of String.
func ParseMode(name string) (Mode, error) {
	i := slices.Index(modeNames, name)
	if i < 0 {
		return Auto, fmt.Errorf("%q is not a mode; choose auto, native or generic", name)
	}
	return Mode(i), nil
}

// Placement says how the program is attached now.
type Placement struct {
	// Mode is Native or Generic.
	Mode Mode
	// Reason says why, in words.
	Reason string
	// Replies is whether XDP sends its answers itself.
	Replies bool
}
