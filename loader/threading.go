package loader

import (
	"fmt"
	"time"

	"github.com/cilium/ebpf/ringbuf"

	"github.com/xroce/xroce/bpf"
)

const (
	inlineSample   = 4 * time.Millisecond
	threadedSample = 10 * time.Millisecond
	// minStreamRate, in small frames' worth of work a second, is about a third of what one
	// core does. Something else limits a slower stream, and a thread would only take a core.
	minStreamRate = 150e3
	// So many bundled packets, or bytes, cost about as much as a small frame.
	packetsPerFrame, bytesPerFrame = 8, 8 << 10
	// Threading stays while it beats the inline rate by this factor, with at most
	// one poor sample in a row. If it lasts for fewer than keptSamples it has failed.
	threadingGain = 1.05
	keptSamples   = 5

	minThreadingPause, maxThreadingPause = 50 * time.Millisecond, 4 * time.Second
)

// threading lets a veth's receive path follow the load. A veth runs XDP inside the
// sender's system call, which is best for latency, and leaves one core to do the
// work of both ends. A NAPI thread moves the receiver's half to another, and works
// in batches, but pays only for a stream and only if a core is free. So each
// stream is tried both ways.
type threading struct {
	device  *Device
	thread  *napiThread
	ticks   *ringbuf.Reader
	closing chan struct{}
	done    chan struct{}
}

// startThreading takes over the setting of an interface in the calling thread's
// network namespace.
func (d *Device) startThreading(name string, index int, inherited bool) (_ *threading, err error) {
	t := &threading{device: d, closing: make(chan struct{}), done: make(chan struct{})}
	if t.thread, err = openNAPIThread(name, index, inherited); err != nil {
		return nil, err
	}
	if t.ticks, err = ringbuf.NewReader(d.objects.XrStreams); err != nil {
		t.thread.close()
		return nil, fmt.Errorf("watch for streams: %w", err)
	}
	go t.run()
	return t, nil
}

func (t *threading) run() {
	defer close(t.done)
	t.thread.stop()
	var tick ringbuf.Record
	for pause := minThreadingPause; t.ticks.ReadInto(&tick) == nil; {
		if inline := t.rate(inlineSample); inline < minStreamRate {
			t.sleep(minThreadingPause)
		} else if t.try(inline) || !t.outlasts(pause) {
			pause = minThreadingPause
		} else {
			pause = min(2*pause, maxThreadingPause)
		}
		for t.ticks.AvailableBytes() > 0 {
			if t.ticks.ReadInto(&tick) != nil {
				return
			}
		}
	}
}

// try threads for as long as that is faster, and reports whether it was.
func (t *threading) try(inline float64) bool {
	if !t.thread.start() {
		return false
	}
	defer t.thread.stop()
	good := 0
	for poor := 0; poor < 2; {
		if t.rate(threadedSample) > inline*threadingGain {
			good, poor = good+1, 0
		} else {
			poor++
		}
	}
	return good >= keptSamples
}

// outlasts waits for so long, unless the stream ends first. The next may differ.
func (t *threading) outlasts(pause time.Duration) bool {
	for ; pause > 0; pause -= 2 * threadedSample {
		if t.rate(2*threadedSample) == 0 {
			return false
		}
	}
	return true
}

// rate measures the work a second. It is 0 without a stream, and once closing.
func (t *threading) rate(period time.Duration) float64 {
	streamedBefore, workBefore := t.totals()
	began := time.Now()
	if !t.sleep(period) {
		return 0
	}
	streamed, work := t.totals()
	if streamed == streamedBefore {
		return 0
	}
	return float64(int64(work-workBefore)) / time.Since(began).Seconds()
}

func (t *threading) totals() (streamed, work uint64) {
	var perCPU []bpf.XDPCounters
	_ = t.device.objects.XrCounters.Lookup(uint32(0), &perCPU) // a failure reads as no stream
	for i := range perCPU {
		c := &perCPU[i]
		streamed += c.StreamedBytes
		work += c.RxPackets + c.RxBundled/packetsPerFrame + c.StreamedBytes/bytesPerFrame
	}
	return streamed, work
}

func (t *threading) sleep(period time.Duration) bool {
	select {
	case <-t.closing:
		return false
	case <-time.After(period):
		return true
	}
}

// close puts the setting back as it was. t may be nil.
func (t *threading) close() {
	if t == nil {
		return
	}
	close(t.closing)
	_ = t.ticks.Flush() // ends a read that waits
	<-t.done
	_ = t.ticks.Close()
	t.thread.close()
}
