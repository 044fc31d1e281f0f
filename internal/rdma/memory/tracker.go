package memory

import (
	"fmt"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// A tagger can tell pages' present mapping from any later one at their addresses.
type tagger interface {
	// tag returns the pages, and any others that it had to tag with them.
	tag(pages extent) (extent, error)
	untag(pages extent)
	// release frees what it keeps for memory that is no longer covered.
	release(*coverage)
	// current returns memory around want of which it can tell, cheaply, that update
	// would find no loss in it.
	current(want extent) extent
	// update reports the covered memory that has lost its tag, and whether that is sure to be all.
	update(covered *coverage, lose func(extent)) bool
}

// A tracker knows which pages are left to the regions that one tagger serves.
type tracker struct {
	tagger
	// reports, if not nil, is ready once a call that unmaps tagged memory waits for update.
	reports *readiness
	// Tagging part of a mapping splits it. Past so many stretches of tagged memory, a
	// tag also covers a short gap to the next, so that the pieces join again.
	crowded int
	regions map[*Region]struct{}
	covered coverage
}

const (
	// shortGap is too short for the mappings that the Go runtime unmaps, at times when
	// no goroutine could hear of it.
	shortGap = 60 << 10
	// maxStretches cost two mappings each, and leave the program a quarter of the 65,530
	// that vm.max_map_count allows by default.
	maxStretches = 24576
)

// trackers is state of the process, as its mappings are.
type trackers struct {
	// mu guards the trackers, and is taken before any Space's lock.
	mu sync.Mutex
	// Each is made when first needed. byEvents stays nil where seccomp refuses it.
	byEvents, bySurvey *tracker
	triedEvents        bool
	// spaces counts the tracked regions of each.
	spaces map[*Space]int
}

var process = trackers{spaces: map[*Space]int{}}

func newTracker(t tagger, crowded int) *tracker {
	return &tracker{tagger: t, crowded: crowded, regions: map[*Region]struct{}{}}
}

func (p *trackers) track(r *Region) error {
	pages := extentOf(r.bytes).roundOut(pageSize)
	// A hole could not be tagged, and so would lead to whatever is mapped there later.
	if pages.call(unix.SYS_MSYNC, unix.MS_ASYNC) != nil {
		return fmt.Errorf("they are not all mapped: %w", unix.EFAULT)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err := p.choose(r, pages); err != nil {
		return err
	}
	p.spaces[r.space]++
	return nil
}

func (p *trackers) choose(r *Region, pages extent) error {
	if !p.triedEvents {
		p.triedEvents = true
		if events, err := openUserfault(); err == nil {
			t := newTracker(events, userfaultSplits)
			t.reports = events.reports
			p.byEvents = t
			go events.watch(func() { t.sync() })
		}
	}
	if p.byEvents.stretches()+p.bySurvey.stretches() >= maxStretches && !p.byEvents.adjoins(pages) && !p.bySurvey.adjoins(pages) {
		return fmt.Errorf("the process has registered %d ranges that lie apart, which is the limit; register fewer and larger ones: %w", maxStretches, unix.ENOMEM)
	}
	if p.byEvents != nil && p.byEvents.track(r, pages) == nil {
		return nil
	}
	if p.bySurvey == nil {
		s, err := openSurvey()
		if err != nil {
			return err
		}
		p.bySurvey = newTracker(s, surveySplits)
	}
	return p.bySurvey.track(r, pages)
}

func (p *trackers) untrack(r *Region) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, open := r.tracker.regions[r]; open {
		p.untrackLocked(r)
	}
}

func (p *trackers) untrackAll(s *Space) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, t := range []*tracker{p.byEvents, p.bySurvey} {
		if t == nil {
			continue
		}
		for r := range t.regions {
			if r.space == s {
				p.untrackLocked(r)
			}
		}
	}
}

func (p *trackers) untrackLocked(r *Region) {
	r.tracker.untrack(r)
	p.spaces[r.space]--
	if p.spaces[r.space] == 0 {
		delete(p.spaces, r.space)
	}
}

// stretches and adjoins take a nil tracker for an empty one.
func (t *tracker) stretches() int {
	if t == nil {
		return 0
	}
	return t.covered.stretches
}

func (t *tracker) adjoins(pages extent) bool {
	return t != nil && t.covered.overlaps(extent{pages.start - min(pages.start, shortGap), pages.end + shortGap})
}

func (t *tracker) track(r *Region, pages extent) error {
	// Regions of an earlier mapping must lose these addresses before they are tagged
	// again. A tag may reach a page further.
	if near := (extent{pages.start - pageSize, pages.end + pageSize}); t.covered.overlaps(near) && !t.current(near).contains(near) {
		t.syncLocked()
	}
	tagged, err := pages, error(unix.EINVAL)
	if t.covered.stretches >= t.crowded {
		tagged, err = t.tag(t.covered.bridge(pages, shortGap))
	}
	if err != nil { // the gap may hold memory of another kind
		tagged, err = t.tag(pages)
	}
	if err != nil {
		return err
	}
	t.covered.change(tagged, func(_ extent, regions int) int { return regions + 1 })
	t.regions[r] = struct{}{}
	r.tracker, r.held = t, []extent{tagged}
	return nil
}

func (t *tracker) untrack(r *Region) {
	delete(t.regions, r)
	for _, held := range r.held {
		t.covered.change(held, func(pages extent, regions int) int {
			if regions == 1 {
				t.untag(pages)
			}
			return regions - 1
		})
	}
	t.release(&t.covered)
}

// catchUp returns memory around want for which the regions are up to date.
func (t *tracker) catchUp(want extent) extent {
	if known := t.current(want); known.contains(want) {
		return known
	}
	if t.sync() {
		return everything
	}
	return extent{}
}

func (t *tracker) sync() bool {
	process.mu.Lock()
	defer process.mu.Unlock()
	return t.syncLocked()
}

// syncLocked holds off every access, since asking lets a waiting munmap return.
func (t *tracker) syncLocked() bool {
	for space := range process.spaces {
		space.copying.Lock()
	}
	defer func() {
		for space := range process.spaces {
			space.copying.Unlock()
		}
	}()
	return t.update(&t.covered, t.lose)
}

func (t *tracker) lose(pages extent) {
	if pages.size() == 0 || !t.covered.overlaps(pages) {
		return
	}
	t.covered.change(pages, func(extent, int) int { return 0 })
	for r := range t.regions {
		if slices.ContainsFunc(r.held, pages.overlaps) {
			r.held = without(r.held, pages)
		}
	}
}
