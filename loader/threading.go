package loader

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bpf"
)

const (
	inlineSample   = 4 * time.Millisecond
	threadedSample = 10 * time.Millisecond
	// minStreamRate, in bytes a second, is about a tenth of what one core can send
	// of the smallest packets.
	minStreamRate = 5e6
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
	setting *os.File
	was     [1]byte
	ticks   *ringbuf.Reader
	closing chan struct{}
	done    chan struct{}
}

// startThreading takes over the setting of an interface in the calling thread's
// network namespace. It needs CAP_SYS_ADMIN.
func (d *Device) startThreading(name string, inherited bool) (_ *threading, err error) {
	t := &threading{device: d, closing: make(chan struct{}), done: make(chan struct{})}
	if t.setting, err = openSysfs("class/net/" + name + "/threaded"); err != nil {
		return nil, fmt.Errorf("open the threaded NAPI setting: %w", err)
	}
	if _, err = t.setting.Read(t.was[:]); err == nil {
		t.ticks, err = ringbuf.NewReader(d.objects.XrStreams)
	}
	if err != nil {
		return nil, errors.Join(err, t.setting.Close())
	}
	if inherited {
		t.was[0] = '0' // the last agent may have died in the middle of a stream
	}
	go t.run()
	return t, nil
}

// openSysfs opens a file of the calling thread's network namespace, which the
// process's own /sys may not show.
func openSysfs(path string) (*os.File, error) {
	filesystem, err := unix.Fsopen("sysfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer unix.Close(filesystem)
	if err := unix.FsconfigCreate(filesystem); err != nil {
		return nil, err
	}
	mount, err := unix.Fsmount(filesystem, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(mount)
	fd, err := unix.Openat(mount, path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// set reports whether it worked. It does not in generic mode, which has no NAPI,
// or once the interface is gone.
func (t *threading) set(value byte) bool {
	_, err := t.setting.WriteAt([]byte{value}, 0)
	return err == nil
}

func (t *threading) run() {
	defer close(t.done)
	t.set('0')
	var tick ringbuf.Record
	for pause := minThreadingPause; t.ticks.ReadInto(&tick) == nil; {
		if inline := t.rate(inlineSample); inline < minStreamRate {
			t.sleep(minThreadingPause)
		} else if t.try(inline) {
			pause = minThreadingPause
		} else {
			t.sleep(pause)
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
	if !t.set('1') {
		return false
	}
	defer t.set('0')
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

// rate measures the streamed bytes a second. It is 0 once closing.
func (t *threading) rate(period time.Duration) float64 {
	before, began := t.streamed(), time.Now()
	if !t.sleep(period) {
		return 0
	}
	return float64(int64(t.streamed()-before)) / time.Since(began).Seconds()
}

func (t *threading) streamed() (sum uint64) {
	var perCPU []bpf.XDPCounters
	_ = t.device.objects.XrCounters.Lookup(uint32(0), &perCPU) // a failure reads as no stream
	for i := range perCPU {
		sum += perCPU[i].StreamedBytes
	}
	return sum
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
	t.set(t.was[0])
	_ = t.setting.Close()
}
