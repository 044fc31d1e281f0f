package link

const (
	batchSize = 64
	cacheLine = 64
)

// A batch holds frames for the links that the kernel copies from at once. They
// lie end to end, so small ones share few pages, and each has a cache line of
// headroom before it.
type batch struct {
	arena []byte
	spans [batchSize]struct{ start, end int }
	count int
	next  int // Where the next frame starts.
}

func newBatch() batch {
	return batch{arena: make([]byte, batchSize*(cacheLine+MaxFrame)), next: cacheLine}
}

func (b *batch) Room() int { return batchSize - b.count }

func (b *batch) Frame() []byte {
	return b.arena[b.next : b.next+MaxFrame : b.next+MaxFrame]
}

func (b *batch) Queue(n int) {
	span := &b.spans[b.count]
	span.start, span.end = b.next, b.next+n
	b.count++
	b.next = (span.end+cacheLine-1)&^(cacheLine-1) + cacheLine
}

// frame returns the i'th frame, preceded by that many bytes of its headroom.
func (b *batch) frame(i, headroom int) []byte {
	return b.arena[b.spans[i].start-headroom : b.spans[i].end]
}

func (b *batch) clear() { b.count, b.next = 0, cacheLine }
