package iwarp

import "math/bits"

// fifo is a queue whose user keeps within the room that it has reserved.
type fifo[T any] struct {
	ring       []T
	head, tail uint
}

func (q *fifo[T]) reserve(room int) {
	if room <= len(q.ring) {
		return
	}
	grown := fifo[T]{ring: make([]T, 1<<bits.Len(uint(room-1)))}
	for q.len() > 0 {
		grown.push(q.pop())
	}
	*q = grown
}

func (q *fifo[T]) len() int { return int(q.tail - q.head) }

func (q *fifo[T]) at(n uint) *T { return &q.ring[n&uint(len(q.ring)-1)] }

func (q *fifo[T]) first() *T { return q.at(q.head) }

func (q *fifo[T]) push(item T) {
	*q.at(q.tail) = item
	q.tail++
}

func (q *fifo[T]) pop() T {
	var none T
	item := *q.first()
	*q.first() = none
	q.head++
	return item
}
