package perf

import (
	"fmt"
	"strings"
)

// Verb is the operation that a test repeats.
type Verb string

// The verbs.
const (
	Write  Verb = "write"
	Read   Verb = "read"
	Send   Verb = "send"
	Atomic Verb = "atomic"
)

// Test is one of perftest's eight.
type Test struct {
	Verb Verb
	// Latency is set for the _lat tests and clear for the _bw ones.
	Latency bool
}

// Tests lists every Test.
func Tests() []Test {
	var tests []Test
	for _, verb := range []Verb{Write, Read, Send, Atomic} {
		tests = append(tests, Test{verb, true}, Test{verb, false})
	}
	return tests
}

func (t Test) String() string {
	if t.Latency {
		return string(t.Verb) + "_lat"
	}
	return string(t.Verb) + "_bw"
}

// ParseTest takes a name such as write_bw, write-bw or ib_write_bw.
func ParseTest(name string) (Test, error) {
	return choose(strings.TrimPrefix(strings.ReplaceAll(name, "-", "_"), "ib_"), Tests()...)
}

// fetches reports whether data flows towards the end that posts.
func (t Test) fetches() bool { return t.Verb == Read || t.Verb == Atomic }

// pingPong reports whether the ends take turns to post.
func (t Test) pingPong() bool { return t.Latency && !t.fetches() }

// Connection is a transport service.
type Connection string

// The services.
const (
	RC  Connection = "RC"
	UC  Connection = "UC"
	UD  Connection = "UD"
	XRC Connection = "XRC"
)

// ParseConnection takes a service's name, in either case.
func ParseConnection(name string) (Connection, error) { return choose(name, RC, UC, UD, XRC) }

func (c Connection) reliable() bool { return c == RC || c == XRC }

// Memory is where the buffers live.
type Memory string

// The kinds of memory.
const (
	// DeviceMemory comes from PD.Alloc, and XDP places data in it.
	DeviceMemory Memory = "device"
	// HeapMemory goes to PD.Register, and the library copies data to it.
	HeapMemory Memory = "heap"
)

// ParseMemory takes "device" or "heap".
func ParseMemory(name string) (Memory, error) { return choose(name, DeviceMemory, HeapMemory) }

// AtomicType is the operation of the atomic tests.
type AtomicType string

// The atomic operations, under perftest's names.
const (
	FetchAdd    AtomicType = "FETCH_AND_ADD"
	CompareSwap AtomicType = "CMP_AND_SWAP"
)

// ParseAtomicType takes perftest's name of an atomic operation, in either case.
func ParseAtomicType(name string) (AtomicType, error) { return choose(name, FetchAdd, CompareSwap) }

func choose[T Test | Connection | Memory | AtomicType](name string, choices ...T) (T, error) {
	names := make([]string, len(choices))
	for i, choice := range choices {
		if names[i] = fmt.Sprint(choice); strings.EqualFold(names[i], name) {
			return choice, nil
		}
	}
	var none T
	return none, fmt.Errorf("%q is not one of %s", name, strings.Join(names, ", "))
}
