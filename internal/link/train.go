package link

const (
	// TrainPackets is UDP_MAX_SEGMENTS, as it was before Linux 6.9.
	TrainPackets = 64
	// trainBytes keeps a train and its headers below an interface's gso_max_size.
	trainBytes = 64<<10 - 256
	// MaxTrains is how many packets a TrainBatch holds, and so how many trains.
	MaxTrains = 2 * TrainPackets
)

// A Train is packets of one size but for a shorter last one, laid end to end from their
// BTHs through their ICRCs. The kernel or the NIC cuts it apart.
type Train[Route any] struct {
	Route           Route
	Bytes           []byte
	Stride, Packets int
}

// A TrainBatch couples packets into trains as they come. A Route is what those of a train
// have in common.
type TrainBatch[Route any] struct {
	// Longest is how many packets a train may have.
	Longest int

	arena        []byte
	used, queued int
	trains       []Train[Route]
	// open says that the newest train may take the next packet.
	open bool
}

// NewTrainBatch returns an empty one.
func NewTrainBatch[Route any]() TrainBatch[Route] {
	return TrainBatch[Route]{Longest: TrainPackets, arena: make([]byte, MaxTrains*MaxFrame), trains: make([]Train[Route], 0, MaxTrains)}
}

// Queued returns the number of packets.
func (b *TrainBatch[Route]) Queued() int { return b.queued }

// Trains returns them, oldest first.
func (b *TrainBatch[Route]) Trains() []Train[Route] { return b.trains }

// Packet returns the buffer for the next packet, with stale contents.
func (b *TrainBatch[Route]) Packet() []byte { return b.arena[b.used:][:MaxFrame] }

// Uncouple has the next packet start a train, as it must if its route is another.
func (b *TrainBatch[Route]) Uncouple() { b.open = false }

// Queue adds the first size bytes of that buffer, and returns the train that ends in them.
func (b *TrainBatch[Route]) Queue(size int, route *Route) *Train[Route] {
	if !b.open || !b.trains[len(b.trains)-1].takes(size, b.Longest) {
		b.trains = b.trains[:len(b.trains)+1]
		t := &b.trains[len(b.trains)-1]
		t.Route = *route
		t.Bytes = b.arena[b.used:b.used]
		t.Stride, t.Packets = size, 0
		b.open = true
	}
	t := &b.trains[len(b.trains)-1]
	t.Bytes = t.Bytes[:len(t.Bytes)+size]
	t.Packets++
	b.queued++
	b.used += size
	return t
}

func (t *Train[Route]) takes(size, longest int) bool {
	length := len(t.Bytes)
	return size <= t.Stride && length == t.Packets*t.Stride && t.Packets < longest && length+size <= trainBytes
}

// Packet returns the i'th.
func (t *Train[Route]) Packet(i int) []byte {
	return t.Bytes[i*t.Stride : min((i+1)*t.Stride, len(t.Bytes))]
}

// Clear empties the batch.
func (b *TrainBatch[Route]) Clear() {
	b.used, b.queued = 0, 0
	b.trains = b.trains[:0]
	b.open = false
}
