package differential_test

import (
	"math/rand/v2"
	"net/netip"
	"unsafe"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const (
	qpIndex  = 9
	srqIndex = maps.MaxQPs + 2
	pd       = 4
	qkey     = 0x11223344

	// Every key covers this much. In device memory, that lies across two pages.
	regionLen = 12 << 10
	regionAt  = maps.PageSize - regionLen/2
	iova      = 0x7000_0000_0000

	ringOrder = 3
	ringAt    = maps.FrameAreaSize

	allRights = maps.AccessLocalWrite | maps.AccessRemoteWrite | maps.AccessRemoteRead | maps.AccessRemoteAtomic |
		maps.AccessFlushGlobal | maps.AccessFlushPersistent
)

// The keys, by the index of their records.
const (
	deviceKey = 1 + iota
	ordinaryKey
	windowKey
	onDemandKey
	readOnlyKey
	foreignKey
	foreignWindowKey
	unmappedKey
	keyCount
)

func keyOf(index int) wire.Key { return wire.Key(0x5a0000a5 | index<<8) }

// dice makes a run's choices, from its seed.
type dice struct{ *rand.Rand }

func (d dice) oneIn(n int) bool { return d.IntN(n) == 0 }

func pick[T any](d dice, choices ...T) T { return choices[d.IntN(len(choices))] }

// near returns mostly the right value, sometimes one beside it, and rarely any.
func (d dice) near(right uint64) uint64 {
	if !d.oneIn(40) {
		return right
	}
	return pick(d, right+1, right-1, right+8, right+1<<23, right+1<<31, right+1<<63, d.Uint64())
}

func (d dice) bytes(n int) []byte {
	b := make([]byte, n)
	for i := range b {
		b[i] = byte(d.Uint32())
	}
	return b
}

// A connection is the records of one QP, and how its peer addresses it. They are
// written here and not by the library, which would give each side its own numbers.
type connection struct {
	qp       maps.QP
	keys     [keyCount]maps.Key
	queue    maps.RecvQueue
	receives [1 << ringOrder]maps.Receive

	family    int
	loopback  bool
	envelopes [2]wire.Envelope
}

func newConnection(d dice, generation uint32) *connection {
	c := &connection{family: d.IntN(2), loopback: d.oneIn(8)}
	c.qp = maps.QP{
		Accepts: uint32(d.near(uint64(maps.AcceptsRequests | maps.AcceptsResponses))), Generation: generation, Pd: pd,
		Access: uint32(d.near(uint64(allRights))), PeerQpn: 0x123456, Qkey: qkey, Pkey: uint16(wire.DefaultPKey),
		Service: uint8(pick(d, wire.RC, wire.RC, wire.RC, wire.XRC, wire.XRC, wire.UC, wire.UD)), MinRnrTimer: 12,
		RecvQueue: uint32(pick(d, qpIndex, srqIndex)), Mtu: pick[uint32](d, 256, 1024, 4096), MaxReads: pick[uint32](d, 2, 16, 16),
		Extensions: uint16(d.IntN(8) | d.IntN(4)), Offered: pick[uint16](d, 0, 0x8000, 0x8003), Notices: uint32(d.IntN(8)),
		Routing:   uint32(d.IntN(2)) | pick(d, 0, 0, maps.RoutingAlternate, maps.RoutingFormer),
		Responder: maps.Responder{ExpectedPsn: uint32(wire.MaxPSN) - uint32(d.IntN(16))},
		Report:    maps.Report{Exists: uint8(d.IntN(2))},
	}
	if wire.Service(c.qp.Service) == wire.XRC {
		c.qp.RecvQueue = uint32(srqIndex)
	}
	c.addPaths(d)
	c.addKeys(generation)
	c.addReceives(d)
	return c
}

func (c *connection) addPaths(d dice) {
	for path, peer := range []netip.Addr{peers[c.family], others[c.family]} {
		back := wire.Envelope{
			SourceMAC: wire.MAC{2, 0, 0, 0, 0, 1}, DestMAC: wire.MAC{2, 0, 0, 0, 0, 2}, VLAN: pick(d, 0, 0, vlan),
			Source: ours[c.family], Dest: peer, HopLimit: 64, SourcePort: 0xc123,
		}
		template := back.Template()
		c.qp.Paths[path] = maps.NewPath(&template, back.VLAN != 0, c.loopback)
		back.SourceMAC, back.DestMAC = back.DestMAC, back.SourceMAC
		back.Source, back.Dest = back.Dest, back.Source
		c.envelopes[path] = back
	}
}

func (c *connection) addKeys(generation uint32) {
	const device = allRights | maps.AccessDeviceMemory
	for index, access := range [keyCount]uint32{
		deviceKey: device, ordinaryKey: allRights, windowKey: device | maps.AccessOneQP, onDemandKey: allRights | maps.AccessOnDemand,
		readOnlyKey: maps.AccessRemoteRead | maps.AccessDeviceMemory, foreignKey: device, unmappedKey: device,
		foreignWindowKey: device | maps.AccessOneQP,
	} {
		c.keys[index] = maps.Key{
			Access: access | maps.AccessLive, Key: uint32(keyOf(index)), Generation: generation, Pd: pd,
			Iova: iova, Length: regionLen, Base: uint64(segment.At(regionAt)),
		}
	}
	c.keys[windowKey].Qp = qpIndex
	c.keys[foreignKey].Pd++
	c.keys[unmappedKey].Base = uint64((segment + 1).At(0))
}

func (c *connection) addReceives(d dice) {
	c.queue = maps.RecvQueue{Ring: uint64(maps.Segment(0).At(ringAt)) + ringOrder, Pd: pd, XrcDomain: pd, Posted: pick[uint32](d, 0, 3, 1000, 1000)}
	if c.qp.RecvQueue != qpIndex {
		c.queue.Shared = 1
	}
	for i := range c.receives {
		offset := pick(d, 0, 0, d.IntN(regionLen))
		c.receives[i] = maps.Receive{Address: iova + uint64(offset), Length: uint32(regionLen - offset), Key: uint32(d.key()), Slot: uint32(i)}
		if d.oneIn(8) {
			c.receives[i].Kind = pick(d, maps.ReceiveScattered, maps.ReceiveScattered, maps.ReceiveInvalid)
		}
	}
}

func (d dice) key() wire.Key {
	if d.oneIn(10) {
		return keyOf(d.IntN(keyCount + 1))
	}
	return keyOf(pick(d, deviceKey, deviceKey, ordinaryKey))
}

func (c *connection) install(s *side) {
	s.QPs[qpIndex] = c.qp
	copy(s.Keys, c.keys[:])
	s.RecvQueues[c.qp.RecvQueue] = c.queue
	copy(s.FirstSegment()[ringAt:], bytesOf(c.receives[:]))
}

func bytesOf[T any](records []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(records))), len(records)*int(unsafe.Sizeof(records[0])))
}
