package memory

import (
	"slices"
	"sync"
)

// A tagger puts a tag on pages' mapping, which no later mapping at their addresses has.
type tagger interface {
	tag(pages extent) error
	untag(pages extent)
	// current returns memory around want of which it can tell, cheaply, that update
	// would find no loss in it.
	current(want extent) extent
	// update reports the memory that has lost its tag, and whether that is sure to be all.
	update(lose func(extent)) bool
}

// A tracker knows which pages are left to the regions that one tagger serves.
type tracker struct {
	tagger
	// Tagging part of a mapping splits it. Past maxSplits, a tag covers the neighbouring
	// pages too, so that the pieces join again.
	maxSplits int
	regions   map[*Region]struct{}
	covered   coverage
}

// trackers is state of the process, as its mappings are.
type trackers struct {
	// mu guards the trackers, and is taken before any Space's lock.
	mu sync.Mutex
	// preferred is in order, and is made for the first region that needs it.
	preferred []*tracker
	// spaces counts the tracked regions of each.
	spaces map[*Space]int
}

var process = trackers{spaces: map[*Space]int{}}

// hugetlb mappings split only at these sizes.
const hugePage, giganticPage = 2 << 20, 1 << 30

func (p *trackers) add(t tagger, maxSplits int) *tracker {
	added := &tracker{tagger: t, maxSplits: maxSplits, regions: map[*Region]struct{}{}}
	p.preferred = append(p.preferred, added)
	return added
}

func (p *trackers) track(r *Region) (err error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.preferred == nil {
		// seccomp often refuses it.
		if events, err := openUserfault(); err == nil {
			t := p.add(events, userfaultSplits)
			go events.watch(func() { t.sync() })
		}
		p.add(&advice{}, adviceSplits)
	}
	for _, t := range p.preferred {
		if err = t.track(r); err == nil {
			p.spaces[r.space]++
			return nil
		}
	}
	return err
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
	for _, t := range p.preferred {
		for r := range t.regions {
			if r.space == s {
				p.untrackLocked(r)
			}
		}
	}
}

func (p *trackers) untrackLocked(r *Region) {
	t := r.tracker
	delete(t.regions, r)
	for _, held := range r.held {
		t.covered.change(held, func(pages extent, regions int) int {
			if regions == 1 {
				t.untag(pages)
			}
			return regions - 1
		})
	}
	p.spaces[r.space]--
	if p.spaces[r.space] == 0 {
		delete(p.spaces, r.space)
	}
}

func (t *tracker) track(r *Region) error {
	pages := extentOf(r.bytes).roundOut(pageSize)
	// Regions of an earlier mapping must lose these addresses before they are tagged again.
	if t.covered.overlaps(pages) && !t.current(pages).contains(pages) {
		t.syncLocked()
	}
	if err := t.tag(pages); err != nil {
		return err
	}
	crowded := len(t.covered) >= t.maxSplits
	if crowded {
		pages = pages.roundOut(hugePage)
	}
	t.covered.change(pages, func(stretch extent, regions int) int {
		if crowded && regions == 0 {
			_ = t.tag(stretch) // the neighbours may be of another kind
		}
		return regions + 1
	})
	t.regions[r] = struct{}{}
	r.tracker, r.held = t, []extent{pages}
	return nil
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
		defer space.copying.Unlock()
	}
	return t.update(t.lose)
}

func (t *tracker) lose(pages extent) {
	if !t.covered.overlaps(pages) {
		return
	}
	t.covered.change(pages, func(extent, int) int { return 0 })
	for r := range t.regions {
		if slices.ContainsFunc(r.held, pages.overlaps) {
			r.held = without(r.held, pages)
		}
	}
}
