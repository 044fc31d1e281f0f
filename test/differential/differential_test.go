// Package differential_test gives the same seeded frames to the responder in the
// kernel and to its translation, and requires that nothing tells them apart.
package differential_test

import (
	"bytes"
	"encoding/binary"
	"flag"
	"fmt"
	gomaps "maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf/btf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
)

var connections = flag.Int("connections", 2000, "how many seeded connections to compare")

// An outcome is all that can be seen of a side after a frame.
type outcome []aspect

type aspect struct {
	name  string
	bytes []byte
}

func (a outcome) compare(b outcome) error {
	for i := range a {
		x, y := a[i].bytes, b[i].bytes
		if bytes.Equal(x, y) {
			continue
		}
		at := 0
		for at < min(len(x), len(y)) && x[at] == y[at] {
			at++
		}
		return fmt.Errorf("%s: from byte %d, the kernel has [% .32x] and the process [% .32x]", a[i].name, at, x[at:], y[at:])
	}
	return nil
}

// deliver returns the verdict, and the frame if it goes anywhere.
func (s *side) deliver(frame []byte, loopback bool) (link.Verdict, []byte) {
	if loopback {
		s.local.Queue(copy(s.local.Frame(), frame))
		s.local.Flush()
		return link.Drop, nil
	}
	verdict, n, err := s.receive(frame, s.out[:])
	must(err)
	switch verdict {
	case link.Reply:
		// A frame has fragments only in the kernel, and a reply keeps them as zeroed padding.
		if len(frame) > firstBuffer {
			return verdict, bytes.TrimRight(s.out[:n], "\x00")
		}
	case link.Drop:
		n = 0
	}
	return verdict, s.out[:n]
}

// firstBuffer is less than a test run puts in its first page.
const firstBuffer = 3000

// drain empties the inbox.
func (s *side) drain() (entries []byte) {
	defer s.Inbox.Release()
	for record, payload := s.Inbox.Next(s.Inbox.End()); record != nil; record, payload = s.Inbox.Next(s.Inbox.End()) {
		entries = append(append(entries, bytesOf([]maps.Record{*record})...), payload...)
	}
	return entries
}

func (s *side) counted() (counts []byte) {
	counters := rig.Must(s.counters())
	for _, name := range slices.Sorted(gomaps.Keys(counters)) {
		counts = binary.BigEndian.AppendUint64(counts, counters[name])
	}
	return counts
}

func (s *side) observe(frame []byte, loopback, drain bool) outcome {
	verdict, out := s.deliver(frame, loopback)
	var entries []byte
	if drain {
		entries = s.drain()
	}
	const margin = 4096
	return outcome{
		{"verdict", []byte{byte(verdict)}},
		{"reply", out},
		{"inbox", entries},
		{"wake-up", fmt.Append(nil, s.Inbox.End(), s.Inbox.Wake(), s.rang())},
		{"QP", bytesOf(s.QPs[qpIndex:][:2])},
		{"keys", bytesOf(s.Keys[:keyCount])},
		{"receive queues", bytesOf([]maps.RecvQueue{s.RecvQueues[qpIndex], s.RecvQueues[srqIndex]})},
		{"pauses", bytesOf([]maps.Pauses{*s.Pauses})},
		{"memory", s.memory[regionAt-margin:][:regionLen+2*margin]},
		{"counters", s.counted()},
	}
}

// everything is too much to compare after each frame.
func (s *side) everything() outcome {
	var phases uint64
	for _, phase := range s.Context.Phases {
		phases += phase.Count
	}
	return outcome{
		{"all QPs", bytesOf(s.QPs)}, {"all keys", bytesOf(s.Keys)}, {"all receive queues", bytesOf(s.RecvQueues)},
		{"segment 0", s.FirstSegment()}, {"all memory", s.memory}, {"phases", fmt.Append(nil, phases)},
	}
}

type pair struct {
	kernel, process *side
	now             mono.Time
	frames          int
}

func (p *pair) both(do func(*side)) {
	do(p.kernel)
	do(p.process)
}

// run compares the life of one connection.
func (p *pair) run(seed int) error {
	d := dice{rand.New(rand.NewPCG(uint64(seed), 0))}
	from := &peer{dice: d, connection: newConnection(d, uint32(seed)), now: &p.kernel.QPs[qpIndex].Responder}
	replies, capturing := !d.oneIn(8), d.oneIn(16)
	p.both(func(s *side) {
		from.install(s)
		must(s.SetReplies(replies))
		must(s.SetCapturing(capturing))
	})
	// At times the library stops for long enough that the inbox fills.
	stopped := seed%1000 >= 900
	for i, mourned := 0, 0; i < 40 && mourned < 2; i++ {
		p.playLibrary(d)
		frame, drain := from.frame(), !stopped && !d.oneIn(4)
		if stopped && i < 16 {
			frame = from.longResponse()
		}
		p.frames++
		if err := p.kernel.observe(frame, from.loopback, drain).compare(p.process.observe(frame, from.loopback, drain)); err != nil {
			return fmt.Errorf("%w\nafter frame %d of seed %d: % .160x", err, i, seed, frame)
		}
		mourned += int(from.now.Failed)
	}
	return nil
}

// playLibrary lets time pass, and changes the records as a library might.
func (p *pair) playLibrary(d dice) {
	p.now += pick[mono.Time](d, 1e3, 1e3, 1e5, 1e8)
	retire, locked := d.oneIn(2), d.oneIn(300)
	wake := pick(d, 0, maps.WakeOnWork, maps.WakeOnAny)
	p.both(func(s *side) {
		must(s.FreezeClock(p.now))
		s.Inbox.SetWake(wake)
		qp := &s.QPs[qpIndex]
		if retire {
			qp.Retired, qp.ReadsRetired = qp.Responder.Queued, qp.Responder.ReadsQueued
		}
		qp.Lock = 0
		if locked {
			qp.Lock = 1
		}
	})
}

func TestBothRespondersAgree(t *testing.T) {
	p := &pair{kernel: inKernel(t), process: inProcess(t)}
	for seed := range *connections {
		if err := p.run(seed); err != nil {
			t.Fatal(err)
		}
	}
	if err := p.kernel.everything().compare(p.process.everything()); err != nil {
		t.Fatal(err)
	}

	// The frames prove something only if they met every way in which one can end.
	counters := rig.Must(p.process.counters())
	for _, field := range responderCounters() {
		if counters[field] == 0 && field != "drop_bad_ticket" && field != "capture_missed" && field != "steered" {
			t.Errorf("no frame counted as %s", field)
		}
	}
	t.Logf("%d frames: %v", p.frames, counters)
}

func responderCounters() (names []string) {
	record, _ := btf.As[*btf.Struct](rig.Must(bpf.LoadXDP()).Maps[bpf.XDPMapXrCounters].Value)
	for _, field := range record.Members {
		names = append(names, field.Name)
	}
	return names
}

// Each case has the process's responder get one thing wrong.
func TestADifferenceIsFound(t *testing.T) {
	type result struct {
		verdict link.Verdict
		out     []byte
	}
	for name, spoil := range map[string]func(*side, *result){
		"verdict": func(_ *side, r *result) { r.verdict = link.Drop },
		"reply":   func(_ *side, r *result) { r.out[len(r.out)-1]++ },
		"inbox": func(s *side, _ *result) {
			if ahead := s.Inbox; !ahead.Empty() {
				record, _ := ahead.Next(ahead.End())
				record.Psn++
			}
		},
		"wake-up":  func(s *side, _ *result) { s.rang() },
		"QP":       func(s *side, _ *result) { s.QPs[qpIndex].Responder.Msn++ },
		"keys":     func(s *side, _ *result) { s.Keys[windowKey].Access = 0 },
		"memory":   func(s *side, _ *result) { s.memory[regionAt-1]++ },
		"counters": func(s *side, _ *result) { s.Context.Counters.Wakeups++ },
	} {
		t.Run(name, func(t *testing.T) {
			p := &pair{kernel: inKernel(t), process: inProcess(t)}
			receive := p.process.receive
			p.process.receive = func(frame, out []byte) (link.Verdict, int, error) {
				verdict, n, err := receive(frame, out)
				r := result{verdict, out[:n]}
				spoil(p.process, &r)
				return r.verdict, n, err
			}
			var err error
			for seed := 0; seed < 50 && err == nil; seed++ {
				err = p.run(seed)
			}
			if err == nil || !strings.HasPrefix(err.Error(), name+":") {
				t.Errorf("the comparison said: %v", err)
			}
		})
	}
}
