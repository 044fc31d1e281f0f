package memory

import (
	"bytes"
	"encoding/binary"
	"os"

	"golang.org/x/sys/unix"
)

// activity saves most surveys. Pages that are present are the ones last surveyed if
// the process has since had no fault and kept its size, for only a fault fills a new
// mapping, and moving an old one over them would shrink the process.
type activity struct {
	statm, pagemap *os.File
	// surveyed is the count from just before the last survey.
	surveyed activityCount
	// scratch is what either file is read into.
	scratch [pagesAhead * pagemapEntry]byte
}

// activityCount is zero if it is not known.
type activityCount struct {
	faults int64
	// size is the text of statm's first field.
	size [16]byte
}

// open leaves out what a process that has changed its user is refused. Each check is then a survey.
func (a *activity) open() {
	a.statm, _ = os.Open("/proc/self/statm")
	a.pagemap, _ = os.Open("/proc/self/pagemap")
}

func (a *activity) count() (now activityCount) {
	var usage unix.Rusage
	if a.statm == nil || unix.Getrusage(unix.RUSAGE_SELF, &usage) != nil {
		return now
	}
	n, _ := a.statm.ReadAt(a.scratch[:len(now.size)], 0)
	size, _, found := bytes.Cut(a.scratch[:n], []byte(" "))
	if !found {
		return now
	}
	copy(now.size[:], size)
	now.faults = usage.Minflt + usage.Majflt
	return now
}

const (
	pagemapEntry   = 8
	pagemapPresent = 1 << 63
	// pagesAhead lets the packets of a long message share one check.
	pagesAhead = 32
)

// unchanged returns the pages from want's first on that are as last surveyed.
func (a *activity) unchanged(want extent) extent {
	if a.pagemap == nil {
		return extent{}
	}
	entries := a.scratch[:]
	first := want.roundOut(pageSize).start
	present := extent{first, first}
	n, _ := a.pagemap.ReadAt(entries, int64(first/pageSize*pagemapEntry))
	for i := 0; i < n && binary.NativeEndian.Uint64(entries[i:])&pagemapPresent != 0; i += pagemapEntry {
		present.end += pageSize
	}
	// This comes second, so that it counts the faults that made those pages present.
	if now := a.count(); now != a.surveyed || now.faults == 0 {
		return extent{}
	}
	return present
}
