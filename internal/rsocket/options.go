package rsocket

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"
)

// A setting is an option whose value is an int.
type setting int

const (
	reuseAddress setting = iota
	keepAlive
	inlineUrgent
	sendBuffer
	recvBuffer
	trafficClass
	trafficClass6
	v6Only
	noDelay
	maxSegment
	keepIdle
	keepInterval
	keepCount
	sendDepth
	recvDepth
	inlineSize
	mappings
	settingCount
)

// options are a socket's. An accepted one starts with a copy of its listener's.
type options struct {
	values                   [settingCount]int
	linger                   unix.Linger
	recvTimeout, sendTimeout unix.Timeval
	nonBlocking              bool
}

func (o *options) has(s setting) bool { return o.values[s] != 0 }

// An Option is the level and the name that setsockopt(2) takes.
type Option struct{ Level, Name int }

// The level and the names of <rdma/rsocket.h>.
const (
	solRDMA                                           = 0x10000
	rdmaSQSize, rdmaRQSize, rdmaInline, rdmaIOMapSize = 0, 1, 2, 3
)

// A rule says what a setting starts as, and what becomes of the value it is given.
type rule struct {
	Option
	initial int
	adjust  func(int) int
}

func flag(n int) int { return min(n&math.MaxUint32, 1) }

func between(low, high int) func(int) int {
	return func(n int) int { return min(max(n, low), high) }
}

// bufferSize doubles, as Linux and rdma-core do.
func bufferSize(n int) int { return between(4<<10, 64<<20)(2 * n) }

func mappingCount(n int) int { return unpackMappings(packMappings(between(0, maxMappings)(n))) }

// Those that TCP needs and a reliable connection does not are only remembered.
var rules = [settingCount]rule{
	reuseAddress:  {Option{unix.SOL_SOCKET, unix.SO_REUSEADDR}, 0, flag},
	keepAlive:     {Option{unix.SOL_SOCKET, unix.SO_KEEPALIVE}, 0, flag},
	inlineUrgent:  {Option{unix.SOL_SOCKET, unix.SO_OOBINLINE}, 0, flag},
	sendBuffer:    {Option{unix.SOL_SOCKET, unix.SO_SNDBUF}, 256 << 10, bufferSize},
	recvBuffer:    {Option{unix.SOL_SOCKET, unix.SO_RCVBUF}, 256 << 10, bufferSize},
	trafficClass:  {Option{unix.IPPROTO_IP, unix.IP_TOS}, 0, between(0, math.MaxUint8)},
	trafficClass6: {Option{unix.IPPROTO_IPV6, unix.IPV6_TCLASS}, 0, between(0, math.MaxUint8)},
	v6Only:        {Option{unix.IPPROTO_IPV6, unix.IPV6_V6ONLY}, 0, flag},
	noDelay:       {Option{unix.IPPROTO_TCP, unix.TCP_NODELAY}, 0, flag},
	maxSegment:    {Option{unix.IPPROTO_TCP, unix.TCP_MAXSEG}, 1024, between(256, 4096)},
	keepIdle:      {Option{unix.IPPROTO_TCP, unix.TCP_KEEPIDLE}, 7200, between(1, math.MaxInt16)},
	keepInterval:  {Option{unix.IPPROTO_TCP, unix.TCP_KEEPINTVL}, 75, between(1, math.MaxInt16)},
	keepCount:     {Option{unix.IPPROTO_TCP, unix.TCP_KEEPCNT}, 9, between(1, math.MaxInt8)},
	sendDepth:     {Option{solRDMA, rdmaSQSize}, 384, between(16, math.MaxInt16)},
	recvDepth:     {Option{solRDMA, rdmaRQSize}, 384, between(16, math.MaxInt16)},
	inlineSize:    {Option{solRDMA, rdmaInline}, 64, between(0, math.MaxInt16)},
	mappings:      {Option{solRDMA, rdmaIOMapSize}, 16, mappingCount},
}

func defaultOptions() (o options) {
	for s, r := range rules {
		o.values[s] = r.initial
	}
	return o
}

func settingOf(option Option) (setting, error) {
	i := slices.IndexFunc(rules[:], func(r rule) bool { return r.Option == option })
	if i < 0 {
		return 0, fmt.Errorf("rsockets have no option %d of level %d: %w", option.Name, option.Level, unix.ENOPROTOOPT)
	}
	return setting(i), nil
}

var (
	lingerOption      = Option{unix.SOL_SOCKET, unix.SO_LINGER}
	recvTimeoutOption = Option{unix.SOL_SOCKET, unix.SO_RCVTIMEO}
	sendTimeoutOption = Option{unix.SOL_SOCKET, unix.SO_SNDTIMEO}
)

func decode[T int32 | unix.Linger | unix.Timeval](value []byte, into *T) error {
	if _, err := binary.Decode(value, binary.NativeEndian, into); err != nil {
		return unix.EINVAL
	}
	return nil
}

func encode[T int32 | unix.Linger | unix.Timeval | unix.TCPInfo](value T) ([]byte, error) {
	return binary.Append(nil, binary.NativeEndian, value)
}

// SetOption is setsockopt(2).
func (s *Socket) SetOption(option Option, value []byte) error {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	switch option {
	case lingerOption:
		return decode(value, &s.options.linger)
	case recvTimeoutOption:
		return decode(value, &s.options.recvTimeout)
	case sendTimeoutOption:
		return decode(value, &s.options.sendTimeout)
	}
	which, err := settingOf(option)
	if err != nil {
		return err
	}
	var n int32
	if err := decode(value, &n); err != nil {
		return err
	}
	if s.state == connecting || s.state == connected {
		if option.Level == solRDMA {
			return unix.EINVAL
		}
		if which == sendBuffer || which == recvBuffer || which == maxSegment {
			return nil // too late, which programs for TCP do not expect
		}
	}
	s.options.values[which] = rules[which].adjust(int(n))
	if which == keepAlive || which == keepIdle {
		s.scheduleKeepAlive()
	}
	return nil
}

// Option is getsockopt(2).
func (s *Socket) Option(option Option) ([]byte, error) {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	switch option {
	case lingerOption:
		return encode(s.options.linger)
	case recvTimeoutOption:
		return encode(s.options.recvTimeout)
	case sendTimeoutOption:
		return encode(s.options.sendTimeout)
	case Option{unix.SOL_SOCKET, unix.SO_ERROR}:
		return encode(int32(s.takeError()))
	case Option{unix.SOL_SOCKET, unix.SO_TYPE}:
		return encode[int32](unix.SOCK_STREAM)
	case Option{unix.IPPROTO_TCP, unix.TCP_INFO}:
		return encode(s.info())
	}
	which, err := settingOf(option)
	if err != nil {
		return nil, err
	}
	return encode(int32(s.options.values[which]))
}

func (s *Socket) takeError() unix.Errno {
	err := s.unreported()
	if err == nil {
		return 0
	}
	s.reported = true
	if errno, carried := errors.AsType[unix.Errno](err); carried {
		return errno
	}
	return unix.EIO
}

func (s *Socket) info() unix.TCPInfo {
	info := unix.TCPInfo{State: unix.BPF_TCP_CLOSE, Snd_mss: uint32(s.options.values[maxSegment])}
	if s.state == connected && s.conn.alive() {
		qp, _ := s.conn.queues.QP.Query() // a device that has closed leaves zeros
		info.State = unix.BPF_TCP_ESTABLISHED
		info.Rtt = uint32(qp.RoundTrip.Microseconds())
		info.Total_retrans = uint32(qp.Resends)
	}
	return info
}

// SetNonBlocking sets O_NONBLOCK, which only Patience minds.
func (s *Socket) SetNonBlocking(on bool) { s.locked(func() { s.options.nonBlocking = on }) }

// Forever is the Patience of a socket that blocks and has no timeout.
const Forever = time.Duration(math.MaxInt64)

// Patience returns how long the program wants a call to wait for Readable, or else for
// room to send. It is 0 only with O_NONBLOCK.
func (s *Socket) Patience(awaited Events) time.Duration {
	s.stack.mu.Lock()
	defer s.stack.mu.Unlock()
	timeout := &s.options.sendTimeout
	if awaited == Readable {
		timeout = &s.options.recvTimeout
	}
	switch {
	case s.options.nonBlocking:
		return 0
	case *timeout == unix.Timeval{} || timeout.Sec >= int64(Forever/time.Second)-1:
		return Forever
	default:
		return max(time.Duration(timeout.Nano()), 1)
	}
}
