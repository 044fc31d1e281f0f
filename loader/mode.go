package loader

import (
	"fmt"
	"slices"
)

// Mode is where the responder runs.
type Mode int

const (
	// Auto is Native on a NIC that allows it, and TC elsewhere.
	Auto Mode = iota
	// Native runs the program in the driver.
	Native
	// Generic runs it after the kernel has built a socket buffer, on any interface.
	Generic
	// TC runs it at tc ingress, after GRO, beside any other programs.
	TC
	// Socket puts nothing in the kernel. Each program runs the responder on a UDP socket.
	Socket
)

var modeNames = []string{Auto: "auto", Native: "native", Generic: "generic", TC: "tc", Socket: "socket"}

func (m Mode) String() string { return modeNames[m] }

// hook names the place in the kernel.
func (m Mode) hook() string {
	if m == TC {
		return "tc"
	}
	return "XDP"
}

// ParseMode is the inverse of String.
func ParseMode(name string) (Mode, error) {
	i := slices.Index(modeNames, name)
	if i < 0 {
		return Auto, fmt.Errorf("%q is not a mode; choose auto, native, tc, generic or socket", name)
	}
	return Mode(i), nil
}

// Placement says how the program is attached now.
type Placement struct {
	// Mode is not Auto.
	Mode Mode
	// Reason says why, in words.
	Reason string
	// Replies is whether the hook sends its answers itself.
	Replies bool
	// GenericPeer is set on a veth whose other end runs xroce in generic mode.
	GenericPeer bool
}

// SendsTrains reports whether programs should. Generic XDP takes a train that crosses a
// veth for one damaged frame, and where one end is in that mode, others are likely to be.
func (p Placement) SendsTrains() bool { return p.Mode != Generic && !p.GenericPeer }
