package perf

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"time"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/internal/roce/wire"
)

// DefaultPort is perftest's.
const DefaultPort = 18515

const (
	maxDuration = 365 * 24 * time.Hour
	atomicSize  = 8
	// sweepEnd is the last size of Options.AllSizes.
	sweepEnd = 8 << 20
)

// Options describes one end of a test. A zero field asks for its default.
type Options struct {
	Test Test
	// Server is the host to connect to. An end with none is the server.
	Server string
	Port   int
	// CM connects through the connection manager, and needs no TCP.
	CM bool
	// IWARP says that the device is iWARP's, and needs CM. NoCRC is for that.
	IWARP, NoCRC bool

	// Size is the length of each message. AllSizes runs every power of two from 2.
	Size     *int
	AllSizes bool
	// A run lasts for Iterations messages on each QP, or for Duration.
	Iterations int
	Duration   time.Duration

	Connection    Connection
	Atomic        AtomicType
	QPCount       int
	Bidirectional bool
	SRQ           bool
	// Multicast sends to a group. The server joins Group, and the client of
	// send_lat the next address.
	Multicast bool
	Group     netip.Addr

	// MTU is the largest path MTU to offer.
	MTU wire.MTU
	// GIDIndex or else IPv6 chooses among the device's addresses.
	GIDIndex                   *int
	IPv6                       bool
	ServiceLevel, TrafficClass int
	// Timeout is the QPs' ACK timeout, as the standard's exponent.
	Timeout *int

	// Standard keeps xroce's extensions off the wire, whatever the peer offers.
	Standard bool
	// Paths is as in verbs.QPConfig.
	Paths int
	// Congestion names an algorithm to use in place of the interface's.
	Congestion string
	// RateLimit is the most payload that each QP moves, in Gbit/s.
	RateLimit float64

	SendDepth, RecvDepth int
	// PostList is how many work requests go to one PostSend. Its default is as
	// many as the queue has room for.
	PostList int
	// CQModeration signals only every so many work requests.
	CQModeration int
	MaxReads     int
	// Inline is the size up to which messages are posted inline.
	Inline int
	// Events sleeps on the CQ in place of polling it.
	Events bool

	Memory Memory
	Verify bool
	// Histogram adds the distribution to each latency.
	Histogram bool
	// Gbits prints Gbit/s in place of MiB/s, and JSON objects in place of the table.
	Gbits, JSON bool
}

// Check returns what is wrong with the options, whatever the device and peer.
func (o Options) Check() error {
	_, err := o.resolve()
	return err
}

// resolve fills in the defaults that need no peer.
func (o Options) resolve() (Options, error) {
	o.Multicast = o.Multicast || o.Group.IsValid()
	if o.Multicast {
		o.Connection = cmp.Or(o.Connection, UD)
	}
	o.Connection = cmp.Or(o.Connection, RC)
	o.Port = cmp.Or(o.Port, DefaultPort)
	o.Atomic = cmp.Or(o.Atomic, FetchAdd)
	o.Memory = cmp.Or(o.Memory, DeviceMemory)
	o.QPCount = cmp.Or(o.QPCount, 1)
	depth := 128
	if o.RateLimit > 0 {
		depth = min(depth, o.limitedDepth())
	}
	o.SendDepth = cmp.Or(o.SendDepth, max(depth, o.PostList))
	if err := o.conflict(); err != nil {
		return o, err
	}
	if o.Duration == 0 && o.Iterations == 0 {
		o.Iterations = 1000
		if o.Test == (Test{Verb: Write}) {
			o.Iterations = 5000
		}
	}
	return o, nil
}

func (o Options) conflict() error {
	test := o.Test
	for _, rule := range []struct {
		broken bool
		reason string
	}{
		{o.Size != nil && o.AllSizes, "-s and -a both choose the size: give one"},
		{o.Iterations > 0 && o.Duration > 0, "-n and -D both say when to stop: give one"},
		{o.AllSizes && o.Duration > 0, "-a runs a number of iterations at each size: use -n in place of -D"},
		{test.Verb == Atomic && (o.AllSizes || o.Size != nil && *o.Size != atomicSize), "atomics are always 8 bytes: leave out -s and -a"},
		{test == Test{Write, true} && o.Size != nil && *o.Size == 0, "write_lat watches a message's last byte: give -s at least 1"},
		{test == Test{Write, true} && o.Events, "write_lat watches memory, which raises no event: leave out -e"},
		{test.Latency && o.Bidirectional, "-b is for the bandwidth tests: leave it out"},
		{test.Latency && o.QPCount > 1, "latency tests use one QP: leave out -q"},
		{test.Latency && o.PostList > 1, "latency tests post one request at a time: leave out -l"},
		{test.Latency && o.RateLimit > 0, "--rate_limit is for the bandwidth tests: leave it out"},
		{!test.Latency && o.Histogram, "-H is for the latency tests: leave it out"},
		{o.Multicast && test.Verb != Send, "multicast carries only SEND: use send_bw or send_lat, or leave out -g"},
		{o.Multicast && o.Connection != UD, "multicast is UD: leave out -c"},
		{o.Multicast && (o.Bidirectional || o.QPCount > 1), "multicast runs one way on one QP: leave out -b and -q"},
		{o.Connection == UD && test.Verb != Send, "UD carries only SEND: use send_bw or send_lat, or another -c"},
		{o.Connection == UC && test.fetches(), "UC has no READ or atomics: use -c RC or -c XRC"},
		{o.NoCRC && !o.IWARP, "only iWARP can go without its CRC: add --iwarp, or leave out --no-crc"},
		{o.IWARP && o.Connection != RC, "iWARP has only RC: leave out --iwarp, or -c and -g"},
		{o.Paths > 1 && !o.extended(), "only xroce's extensions of RoCE can spray: leave out --paths, or --iwarp and --standard"},
		{o.IWARP && o.Congestion != "", "iWARP leaves congestion to TCP: leave out --cc"},
		{o.CM && o.Connection != RC, "-R connects RC QPs only: leave out -R, or -c and -g"},
		{o.SRQ && test.Verb != Send, "only SEND uses receives: use send_bw or send_lat, or leave out --use-srq"},
		{o.sharesReceives() && o.RecvDepth > 0 && o.RecvDepth < o.QPCount, "an SRQ needs a receive for each QP: give -r at least as much as -q"},
		{o.PostList > o.SendDepth, "a post list must fit the send queue: give -t at least as much as -l"},
		{o.PostList > 1 && o.CQModeration > 0 && o.PostList%o.CQModeration != 0, "a post list must end with a completion: make -l a multiple of -Q"},
	} {
		if rule.broken {
			return errors.New(rule.reason)
		}
	}
	return nil
}

// extended reports whether this end offers xroce's extensions.
func (o Options) extended() bool { return !o.IWARP && !o.Standard }

func (o Options) client() bool { return o.Server != "" }

// posts reports whether this end posts to its send queues.
func (o Options) posts() bool { return o.client() || o.Bidirectional || o.Test.pingPong() }

// serves reports whether the peer posts to its send queues.
func (o Options) serves() bool { return !o.client() || o.Bidirectional || o.Test.pingPong() }

// receives reports whether this end posts receives.
func (o Options) receives() bool { return o.Test.Verb == Send && o.serves() }

func (o Options) sharesReceives() bool { return o.SRQ || o.Connection == XRC }

// timeoutCode returns the exponent of the ACK timeout, or 0 for the default. To
// perftest 0 means no timeout, and 31 is hours.
func (o Options) timeoutCode() uint8 {
	if o.Timeout == nil {
		return 0
	}
	return uint8(cmp.Or(*o.Timeout, 31))
}

// size returns the length of a message, unless the test is a sweep.
func (o Options) size() int {
	switch {
	case o.Size != nil:
		return *o.Size
	case o.Test.Verb == Atomic:
		return atomicSize
	case o.Test.Latency:
		return 2
	}
	return 64 << 10
}

// sizesFor returns the lengths to run, in rising order.
func (o Options) sizesFor(mtu wire.MTU) ([]int, error) {
	limit := wire.MaxMessage
	if o.Connection == UD {
		limit = int(mtu)
	}
	if o.Size != nil && *o.Size > limit {
		return nil, fmt.Errorf("a UD message is one packet, and %d bytes is more than the path MTU: give -s at most %d", *o.Size, limit)
	}
	if !o.AllSizes {
		return []int{min(o.size(), limit)}, nil
	}
	var sizes []int
	for size := 2; size <= min(limit, sweepEnd); size *= 2 {
		sizes = append(sizes, size)
	}
	return sizes, nil
}

// signalEvery returns how many work requests make one completion.
func (o Options) signalEvery(size int) int {
	every := 32 // a quarter of the default queue, so that it is refilled before it runs dry
	switch {
	case o.Test.Latency && o.Test.fetches():
		every = 1
	case o.CQModeration > 0:
		every = o.CQModeration
	case o.Test.Latency:
		every = 16 // on a veth, an ACK for every message takes a third of the round trip
	case o.PostList > 1:
		every = o.PostList
	case size > 8192 || o.RateLimit > 0:
		every = 1
	}
	return min(every, o.SendDepth)
}

// shared returns the options that mean nothing unless both ends have them. The
// others, such as queue depths and the kind of memory, are each end's own.
func (o Options) shared() []handshake.Setting {
	onOff := map[bool]string{true: "on", false: "off"}
	duration := onOff[false]
	if o.Duration > 0 {
		duration = o.Duration.String()
	}
	return []handshake.Setting{
		{Flag: "the test", Value: o.Test.String()},
		{Flag: "-g (--mcg)", Value: onOff[o.Multicast]},
		{Flag: "-c (--connection)", Value: string(o.Connection)},
		{Flag: "-a (--all)", Value: onOff[o.AllSizes]},
		{Flag: "-s (--size)", Value: strconv.Itoa(o.size())},
		{Flag: "-D (--duration)", Value: duration},
		{Flag: "-n (--iters)", Value: strconv.Itoa(o.Iterations)},
		{Flag: "-q (--qp)", Value: strconv.Itoa(o.QPCount)},
		{Flag: "-b (--bidirectional)", Value: onOff[o.Bidirectional]},
		{Flag: "-A (--atomic_type)", Value: string(o.Atomic)},
		{Flag: "--verify", Value: onOff[o.Verify]},
	}
}
