package cgroup

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// margin stays free under every limit, for the process that allocates and so
	// that the program can go on after a refusal.
	margin = 8 << 20
	// pageTableShare is the part of a size that it takes to map it.
	pageTableShare = 512
	// freeingTime allows for the kernel, which frees a map in the background.
	freeingTime   = time.Second
	retryInterval = 10 * time.Millisecond
)

// A LimitError says that a cgroup has no room. It matches unix.ENOMEM.
type LimitError struct {
	group             Group
	limit, room, want int
}

func (e *LimitError) Error() string {
	return fmt.Sprintf("cgroup %q has %d MiB left of its limit of %d MiB, too little for %d MiB more; use less memory, or raise the limit",
		e.group, max(e.room, 0)>>20, e.limit>>20, e.want>>20)
}

func (e *LimitError) Unwrap() error { return unix.ENOMEM }

// An Admission lets allocations start only if they fit, so that none draws the
// OOM killer. The zero value is ready, and safe for concurrent use.
type Admission struct {
	mu      sync.Mutex
	granted map[*Grant]struct{}
	freedAt time.Time
}

// A Grant is room for one allocation.
type Grant struct {
	// Payer is the cgroup that must be charged, or nil for that of this process.
	Payer *Group

	admission *Admission
	limits    []limit
	bytes     int
}

// Admit finds room for what this process is about to allocate on behalf of a
// program. That must be charged to the program if it has a limit which this
// process does not share.
func (a *Admission) Admit(ctx context.Context, program Group, bytes int) (*Grant, error) {
	g := &Grant{admission: a, bytes: bytes + bytes/pageTableShare}
	if own, err := program.hierarchy.Of(os.Getpid()); err == nil {
		g.limits = own.limits()
	}
	theirs := program.limits()
	if slices.ContainsFunc(theirs, func(l limit) bool { return !slices.Contains(g.limits, l) }) {
		g.Payer, g.limits = &program, theirs
	}
	for began := time.Now(); ; {
		unsettled, err := a.try(g, began)
		if err == nil {
			return g, nil
		}
		if !unsettled {
			return nil, err
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(retryInterval):
		}
	}
}

// try also reports whether a refusal may be wrong: an allocation in progress
// counts twice, and memory just given back still counts.
func (a *Admission) try(g *Grant, began time.Time) (unsettled bool, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for _, l := range g.limits {
		promised := a.promised(l.group)
		room, err := l.room(g.bytes + promised + margin)
		if err != nil {
			return false, fmt.Errorf("read the memory use of cgroup %q: %w", l.group, err)
		}
		if room -= promised + margin; g.bytes > room {
			freeing := time.Since(a.freedAt) < freeingTime && time.Since(began) < freeingTime
			return promised > 0 || freeing, &LimitError{group: l.group, limit: l.bytes, room: room, want: g.bytes}
		}
	}
	if a.granted == nil {
		a.granted = map[*Grant]struct{}{}
	}
	a.granted[g] = struct{}{}
	return false, nil
}

// promised needs a.mu.
func (a *Admission) promised(group Group) (bytes int) {
	for g := range a.granted {
		if slices.ContainsFunc(g.limits, func(l limit) bool { return l.group == group }) {
			bytes += g.bytes
		}
	}
	return bytes
}

// Freed says that memory has just been given back.
func (a *Admission) Freed() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.freedAt = time.Now()
}

// Done says that the allocation has been made, or has failed.
func (g *Grant) Done() {
	g.admission.mu.Lock()
	defer g.admission.mu.Unlock()
	delete(g.admission.granted, g)
}
