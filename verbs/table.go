package verbs

import (
	"crypto/rand"
	"encoding/binary"
)

// table gives objects their indexes in the arrays shared with XDP. It goes
// round, so that a number is reused as late as possible.
type table[T any] struct {
	entries    []*T
	next, used int
	limitName  string
}

func newTable[T any](size int, limitName string) table[T] {
	return table[T]{entries: make([]*T, size), next: int(random()) % size, limitName: limitName}
}

func (t *table[T]) add(object *T) (index int, err error) {
	if t.used == len(t.entries) {
		return 0, errorf(ErrLimit, "the device has reached the limit %s of %d", t.limitName, len(t.entries))
	}
	for t.entries[t.next] != nil {
		t.next = (t.next + 1) % len(t.entries)
	}
	index, t.next = t.next, (t.next+1)%len(t.entries)
	t.entries[index] = object
	t.used++
	return index, nil
}

func (t *table[T]) remove(index int) {
	t.entries[index] = nil
	t.used--
}

// all yields the objects in the table.
func (t *table[T]) all(yield func(*T) bool) {
	for _, object := range t.entries {
		if object != nil && !yield(object) {
			return
		}
	}
}

// random returns bits that a peer cannot predict.
func random() uint32 {
	var b [4]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.NativeEndian.Uint32(b[:])
}
