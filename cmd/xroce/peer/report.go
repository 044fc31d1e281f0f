package peer

import (
	"cmp"
	"fmt"
	"io"
	"strings"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/describe"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs"
)

// maxNotes bounds what a peer can make this end print.
const maxNotes = 64

// A reporter says what goes on. say and once are safe for concurrent use.
type reporter struct {
	mu   sync.Mutex
	out  io.Writer
	said map[string]bool

	state *maps.State
	qpn   wire.QPN
	// last is the sample of the last line.
	last sample
}

// A sample is the counters at one time. It is only looked at, so it need not be consistent.
type sample struct {
	at       time.Time
	library  maps.Counters
	received maps.ResponderCounters
}

func newReporter(out io.Writer) *reporter { return &reporter{out: out, said: map[string]bool{}} }

func (r *reporter) watch(state *maps.State, qpn wire.QPN) {
	r.state = state
	r.qpn = qpn
	r.last.at = time.Now()
}

func (r *reporter) say(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	fmt.Fprintln(r.out, line)
}

func (r *reporter) once(line string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.said[line] && len(r.said) < maxNotes {
		r.said[line] = true
		fmt.Fprintln(r.out, line)
	}
}

// qp leaves keys out, as they are not those of the wire.
func (r *reporter) qp() protocol.QPStatus {
	return describe.Context{State: r.state}.QP(maps.IndexOf(r.qpn))
}

func (r *reporter) failure() string { return r.qp().Error }

// noteWaiting leaves retries to the counters, and their cause to the failure.
func (r *reporter) noteWaiting() {
	if waiting := r.qp().Waiting; waiting != "" && !strings.HasPrefix(waiting, "retry") {
		r.once(waiting)
	}
}

func (r *reporter) sample(now time.Time) sample {
	return sample{now, r.state.Context.Counters, *r.state.Received}
}

// progress prints a line for each second in which a packet has come or gone.
func (r *reporter) progress(now time.Time) {
	elapsed := now.Sub(r.last.at)
	if elapsed < time.Second {
		return
	}
	s, last := r.sample(now), r.last
	r.last = s
	in, out := s.received.RxPackets-last.received.RxPackets, s.library.TxPackets-last.library.TxPackets
	rate := func(bytes uint64) string {
		if bytes == 0 {
			return "idle"
		}
		return verbs.Rate(float64(bytes) * 8 / elapsed.Seconds()).String()
	}
	if in+out > 0 {
		r.say(fmt.Sprintf("%s  in %d packets, %s; out %d packets, %s%s", now.Format(time.TimeOnly),
			in, rate(s.received.RxBytes-last.received.RxBytes), out, rate(s.library.TxBytes-last.library.TxBytes), s.errorsSince(&last)))
	}
}

func (r *reporter) totals(w io.Writer, requests, messages int) {
	s, qp := r.sample(time.Now()), r.qp()
	fmt.Fprintf(w, "%d requests completed, %d messages received, %d bytes accepted; %d packets in, %d out%s\n",
		requests, messages, qp.ReceivedBytes, s.received.RxPackets, s.library.TxPackets, cmp.Or(s.errorsSince(&sample{}), "; no errors"))
}

type count struct {
	n    uint64
	name string
}

func (s *sample) errors() []count {
	in, lib := &s.received, &s.library
	return []count{
		{in.DropBadIcrc, "bad ICRCs"},
		{in.DropBadLength + in.DropBadVersion, "malformed"},
		{in.DropBadPkey, "with a wrong P_Key"},
		{in.DropBadQkey, "with a wrong Q_Key"},
		{in.DropWrongService, "of another service"},
		{in.DropOutOfSequence, "out of sequence"},
		{in.DuplicateRequests, "duplicates"},
		{in.NakRnr + in.DropNoReceive, "found no receive"},
		{in.NakInvalidRequest + in.NakRemoteAccess + in.NakRemoteOperation + in.DropInvalidUnreliable, "refused"},
		{in.CeMarked, "congestion marks"},
		{in.CnpReceived, "CNPs"},
		{lib.NaksReceived, "NAKs"},
		{lib.RnrNaksReceived, "RNR NAKs"},
		{lib.StaleResponses, "stale responses"},
		{lib.AckTimeouts, "timeouts"},
		{lib.Retransmits, "resent"},
	}
}

func (s *sample) errorsSince(earlier *sample) string {
	var text strings.Builder
	before := earlier.errors()
	for i, c := range s.errors() {
		if n := c.n - before[i].n; n > 0 {
			fmt.Fprintf(&text, "; %d %s", n, c.name)
		}
	}
	return text.String()
}
