package memory

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"sync"
)

// A Space holds the regions of one device. One goroutine at a time may access
// them, or call Recheck. Its zero value is ready for use.
type Space struct {
	// copying is held during each access to a tracked region, and by whoever takes
	// pages from one.
	copying sync.Mutex
	// holding says that accesses have it, and runs counts the calls of BeginRun yet to end.
	holding bool
	runs    int
	// checked is memory of which checkedBy has had no later news, since Recheck.
	checked   extent
	checkedBy *tracker
}

// Recheck has later accesses heed every change that the program has made to its
// mappings so far. Where the kernel does not report them, asking takes system calls,
// which the accesses between two calls of Recheck share.
func (s *Space) Recheck() { s.checkedBy = nil }

// BeginRun lets the accesses until EndRun share one turn at the lock. Taking it for each
// would have every copy wait for the last one's stores. No region may be made or closed
// meanwhile, and the program's calls that unmap memory may have to wait. Runs nest.
func (s *Space) BeginRun() { s.runs++ }

// EndRun follows each BeginRun.
func (s *Space) EndRun() {
	s.runs--
	s.endAccess()
}

func (s *Space) hold() {
	if !s.holding {
		s.copying.Lock()
		s.holding = true
	}
}

func (s *Space) letGo() {
	if s.holding {
		s.holding = false
		s.copying.Unlock()
	}
}

func (s *Space) endAccess() {
	if s.runs == 0 {
		s.letGo()
	}
}

// Close closes every region that is left.
func (s *Space) Close() { process.untrackAll(s) }

// A Region is registered memory.
type Region struct {
	bytes []byte
	space *Space
	// tracker is nil if the region goes by addresses alone.
	tracker *tracker
	// held is what is left of the region's pages. Changing it takes the locks of both
	// the process and the space.
	held []extent
}

// Untracked returns a region that is whatever is mapped at its addresses: memory
// that is paged on demand, or that its owner keeps mapped.
func Untracked(mem []byte) *Region { return &Region{bytes: mem} }

// Register returns a region of the pages that are mapped at mem now. It touches none.
func (s *Space) Register(mem []byte) (*Region, error) {
	if len(mem) == 0 || collected(mem) {
		return Untracked(mem), nil
	}
	r := &Region{bytes: mem, space: s}
	if err := process.track(r); err != nil {
		return nil, fmt.Errorf("register %d bytes at %#x: %w", len(mem), Address(mem), err)
	}
	return r, nil
}

// collected reports whether mem is Go's own, and so stays mapped while a region
// refers to it. The runtime tells only by refusing a cleanup for any other.
func collected(mem []byte) (yes bool) {
	defer func() { yes = recover() == nil }()
	runtime.AddCleanup(&mem[0], func(struct{}) {}, struct{}{}).Stop()
	return true
}

// Span returns the whole region.
func (r *Region) Span() Span { return Span{r.bytes, r} }

// Close ends the region, if it is open. No access may be under way.
func (r *Region) Close() {
	if r.tracker != nil {
		process.untrack(r)
	}
}

// enter reports whether the region still has the bytes and, if so, keeps it so until leave.
func (r *Region) enter(b []byte) bool {
	if r.tracker == nil {
		return true
	}
	s, want := r.space, extentOf(b)
	if r.tracker.reports == nil && !s.check(r.tracker, want) {
		return false
	}
	s.hold()
	if !r.holds(want) {
		s.endAccess()
		return false
	}
	return true
}

// check brings the regions of a tracker that gets no reports up to date for want.
func (s *Space) check(t *tracker, want extent) bool {
	if s.checkedBy != t || !s.checked.contains(want) {
		s.letGo()
		s.checked = t.catchUp(want)
		s.checkedBy = t
	}
	return s.checked.contains(want)
}

func (r *Region) holds(want extent) bool {
	for _, held := range r.held {
		if held.contains(want) {
			return true
		}
	}
	return false
}

// confirm is enter again, for a report that has come since. After a read it tells
// whether the bytes came from the region's own pages.
func (r *Region) confirm(b []byte) bool {
	if r.tracker == nil || r.tracker.reports == nil || !r.tracker.reports.ready() {
		return true
	}
	r.space.letGo()
	known := r.tracker.sync()
	r.space.hold()
	return known && r.holds(extentOf(b))
}

// prepare is confirm before a write. A fault waits out any call that is unmapping the
// page, and the write would then go on in what is mapped next. So the faults come first.
func (r *Region) prepare(b []byte) bool {
	if r.tracker == nil || r.tracker.reports == nil {
		return true
	}
	touchPages(b)
	return r.confirm(b)
}

// leave is deferred by an access, which then returns false if it has faulted.
func (r *Region) leave(panicOnFault bool) {
	r.unlock()
	debug.SetPanicOnFault(panicOnFault)
	if cause := recover(); cause != nil {
		if _, fault := cause.(interface{ Addr() uintptr }); !fault {
			panic(cause)
		}
	}
}

func (r *Region) unlock() {
	if r.tracker != nil {
		r.space.endAccess()
	}
}
