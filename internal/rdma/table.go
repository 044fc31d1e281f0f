package rdma

import "golang.org/x/sys/unix"

// Table gives objects their indexes. It goes round, so that a number is reused as
// late as possible.
type Table[T any] struct {
	entries    []*T
	next, used int
	limitName  string
}

// NewTable returns a table whose first index will be first, modulo its size.
func NewTable[T any](size int, first uint32, limitName string) Table[T] {
	return Table[T]{entries: make([]*T, size), next: int(first) % size, limitName: limitName}
}

// Add returns the object's index.
func (t *Table[T]) Add(object *T) (index int, err error) {
	if t.used == len(t.entries) {
		return 0, Errorf(ErrLimit, "the device has reached the limit %s of %d: %w", t.limitName, len(t.entries), unix.ENOMEM)
	}
	for t.entries[t.next] != nil {
		t.next = (t.next + 1) % len(t.entries)
	}
	index = t.next
	t.entries[index] = object
	t.next = (index + 1) % len(t.entries)
	t.used++
	return index, nil
}

// At returns the object at an index, or nil.
func (t *Table[T]) At(index int) *T { return t.entries[index] }

// Remove frees an index.
func (t *Table[T]) Remove(index int) {
	t.entries[index] = nil
	t.used--
}

// Len returns the number of objects.
func (t *Table[T]) Len() int { return t.used }

// All yields the objects.
func (t *Table[T]) All(yield func(*T) bool) {
	for _, object := range t.entries {
		if object != nil && !yield(object) {
			return
		}
	}
}
