package memory

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

// advice tags any mapping with MADV_RANDOM, and finds the tag in /proc/self/smaps.
// It serves where userfault cannot: for files, and under seccomp.
//
// Reading smaps takes about a millisecond. It is skipped while the pages are present
// and the process has had no fault, since only a fault fills a new mapping.
type advice struct {
	// mu guards the rest.
	mu                    sync.Mutex
	smaps, statm, pagemap *os.File
	table                 mappingTable
	// scanned is the activity just before smaps was last read.
	scanned activity
}

// adviceSplits keeps smaps short.
const adviceSplits = 128

// activity differs after the process has filled a page, or moved pages over others.
type activity struct {
	faults int64
	// size is the text of statm's first field, the size of the address space.
	size [16]byte
}

func (a *advice) open() (err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.smaps != nil {
		return nil
	}
	if a.smaps, err = os.Open("/proc/self/smaps"); err != nil {
		return fmt.Errorf("without userfaultfd, following this memory takes /proc: %w", err)
	}
	// A process that has changed its user may be refused these. Every check then reads smaps.
	a.statm, _ = os.Open("/proc/self/statm")
	a.pagemap, _ = os.Open("/proc/self/pagemap")
	return nil
}

func (a *advice) tag(pages extent) error {
	if err := a.open(); err != nil {
		return err
	}
	err := pages.call(unix.SYS_MADVISE, unix.MADV_RANDOM)
	for _, unit := range [...]uintptr{hugePage, giganticPage} {
		if errors.Is(err, unix.EINVAL) {
			err = pages.roundOut(unit).call(unix.SYS_MADVISE, unix.MADV_RANDOM)
		}
	}
	switch {
	case errors.Is(err, unix.ENOMEM): // it has holes, which are lost at the next scan
		return nil
	case errors.Is(err, unix.EAGAIN):
		return fmt.Errorf("the process has as many mappings as vm.max_map_count allows: %w", unix.ENOMEM)
	}
	return err
}

// untag fails on part of a huge page, whose tag may serve another region.
func (a *advice) untag(pages extent) { _ = pages.call(unix.SYS_MADVISE, unix.MADV_NORMAL) }

func (a *advice) activity() (now activity, ok bool) {
	var usage unix.Rusage
	if a.statm == nil || unix.Getrusage(unix.RUSAGE_SELF, &usage) != nil {
		return now, false
	}
	now.faults = usage.Minflt + usage.Majflt
	n, _ := a.statm.ReadAt(now.size[:], 0)
	for i, c := range now.size[:n] {
		if c == ' ' {
			clear(now.size[i:])
			return now, true
		}
	}
	return now, false
}

const (
	pagemapEntry   = 8
	pagemapPresent = 1 << 63
	// pagesAhead lets the packets of a long message share one check.
	pagesAhead = 32
)

func (a *advice) current(want extent) extent {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.pagemap == nil {
		return extent{}
	}
	var entries [pagesAhead * pagemapEntry]byte
	present := extent{want.start &^ (pageSize - 1), want.start &^ (pageSize - 1)}
	n, _ := a.pagemap.ReadAt(entries[:], int64(present.start/pageSize*pagemapEntry))
	for i := 0; i < n && binary.NativeEndian.Uint64(entries[i:])&pagemapPresent != 0; i += pagemapEntry {
		present.end += pageSize
	}
	// This comes second, so that it counts the faults that made those pages present.
	if now, ok := a.activity(); !ok || now != a.scanned {
		return extent{}
	}
	return present
}

func (a *advice) update(lose func(extent)) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	before, _ := a.activity()
	if a.table.read(a.smaps) != nil {
		return false
	}
	var untagged extent
	for m := range a.table.all {
		if m.random {
			untagged.end = m.start
			if untagged.start < untagged.end {
				lose(untagged)
			}
			untagged.start = max(untagged.start, m.end)
		}
	}
	lose(extent{untagged.start, everything.end})
	a.scanned = before
	return true
}
