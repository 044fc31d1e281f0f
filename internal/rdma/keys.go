package rdma

import "github.com/xroce/xroce/internal/rdma/memory"

// Buffer is a range of local memory.
type Buffer struct {
	Addr uint64
	Len  int
	Key  Key
}

// Remote is a place in a peer's memory.
type Remote struct {
	Addr uint64
	Key  Key
}

// DeviceAddress is a provider's name for a place in its device memory. It is never 0.
type DeviceAddress uint64

// Scope is the memory that a key gives access to, and on what terms.
type Scope struct {
	PD     DomainID
	Access Access
	// IOVA is the address by which the first byte is known.
	IOVA   uint64
	Memory memory.Span
	// Base is 0 for ordinary memory.
	Base DeviceAddress
}

// Covers reports whether the scope holds a range.
func (s *Scope) Covers(addr, length uint64) bool {
	size := uint64(len(s.Memory.Bytes))
	return addr >= s.IOVA && addr-s.IOVA <= size && length <= size-(addr-s.IOVA)
}

// Generation tells apart the scopes that one entry of the key table has had.
type Generation uint32

// Grant is an entry of the key table: an MR or a window.
type Grant struct {
	Scope
	key        Key
	generation Generation
	live       bool
	// window is nil for an MR, and windows counts those that are bound to one.
	window  *Window
	windows int
}

// Key returns the key.
func (g *Grant) Key() Key { return g.key }

// Window returns nil for an MR.
func (g *Grant) Window() *Window { return g.window }

// A KeyChecker is the part of a provider that checks peers' keys on its own copy of the table.
type KeyChecker interface {
	// Publish lets peers use a grant.
	Publish(*Grant) Generation
	// Revoke returns once no peer can. What had been accepted is carried out first.
	Revoke(*Grant)
	// Settle carries out what has been accepted, such as a peer's invalidation.
	Settle()
}

// A key is 8 random bits, the index of its entry, and an 8-bit tag.
const (
	// KeyTag is the part of a window's key that its owner chooses.
	KeyTag Key = 0xff
	// KeyIndexes is the most entries that a table can have.
	KeyIndexes = 1 << 16
)

// Index returns the entry of the table that the key names.
func (k Key) Index() int { return int(k>>8) % KeyIndexes }

// Keys is a device's key table.
type Keys struct {
	// Space holds the ordinary memory behind the keys.
	Space   memory.Space
	table   Table[Grant]
	checker KeyChecker
}

// NewKeys returns an empty table.
func NewKeys(checker KeyChecker) *Keys {
	return &Keys{table: NewTable[Grant](KeyIndexes, Random(), "MaxKeys"), checker: checker}
}

// add gives the grant an entry, and a key with every other bit random.
func (k *Keys) add(g *Grant) error {
	index, err := k.table.Add(g)
	if err != nil {
		return err
	}
	const indexBits = Key(KeyIndexes-1) << 8
	for g.key == 0 {
		g.key = Key(Random())&^indexBits | Key(index)<<8
	}
	return nil
}

func (k *Keys) publish(g *Grant) {
	g.generation = k.checker.Publish(g)
	g.live = true
}

func (k *Keys) revoke(g *Grant) {
	if g.live {
		k.checker.Revoke(g)
		g.live = false
	}
}

// Register makes g an MR with the scope.
func (k *Keys) Register(g *Grant, scope Scope) error {
	if err := k.add(g); err != nil {
		return err
	}
	g.Scope = scope
	k.publish(g)
	return nil
}

// Reregister gives an MR another scope, under the same key.
func (k *Keys) Reregister(g *Grant, scope Scope) error {
	if err := k.revokeMR(g); err != nil {
		return err
	}
	g.Scope = scope
	k.publish(g)
	return nil
}

// Deregister ends an MR. Once it returns, no packet touches the memory.
func (k *Keys) Deregister(g *Grant) error {
	if err := k.revokeMR(g); err != nil {
		return err
	}
	k.table.Remove(g.key.Index())
	return nil
}

func (k *Keys) revokeMR(g *Grant) error {
	if g.windows > 0 {
		k.checker.Settle()
	}
	if g.windows > 0 {
		return Errorf(ErrBusy, "%d windows are still bound to the MR", g.windows)
	}
	k.revoke(g)
	return nil
}

// Current returns the grant that the checker found, unless it has been revoked since.
func (k *Keys) Current(key Key, generation Generation) *Grant {
	if g := k.table.At(key.Index()); g != nil && g.live && g.generation == generation {
		return g
	}
	return nil
}

// lookUp checks a buffer of a work request. Windows are for peers only.
func (k *Keys) lookUp(pd DomainID, b *Buffer, need Access) *Grant {
	g := k.table.At(b.Key.Index())
	if g == nil || !g.live || g.key != b.Key || g.PD != pd || g.window != nil ||
		g.Access&need != need || !g.Covers(b.Addr, uint64(b.Len)) {
		return nil
	}
	return g
}

// Usable reports whether every buffer lies in an MR of the PD that has the rights.
func (k *Keys) Usable(pd DomainID, buffers []Buffer, need Access) bool {
	for i := range buffers {
		if k.lookUp(pd, &buffers[i], need) == nil {
			return false
		}
	}
	return true
}

// Gather fills dst from the buffers, starting offset bytes into them.
func (k *Keys) Gather(pd DomainID, dst []byte, buffers []Buffer, offset uint32) bool {
	return k.transfer(pd, dst, buffers, int(offset), 0)
}

// Scatter is the reverse of Gather.
func (k *Keys) Scatter(pd DomainID, buffers []Buffer, offset uint32, src []byte) bool {
	return k.transfer(pd, src, buffers, int(offset), LocalWrite)
}

// transfer looks keys up afresh, so that an MR is never touched once it is closed.
func (k *Keys) transfer(pd DomainID, data []byte, buffers []Buffer, offset int, need Access) bool {
	for i := 0; len(data) > 0; i++ {
		b := &buffers[i]
		if offset >= b.Len {
			offset -= b.Len
			continue
		}
		g := k.lookUp(pd, b, need)
		if g == nil {
			return false
		}
		at, part := b.Addr-g.IOVA+uint64(offset), data[:min(len(data), b.Len-offset)]
		if need == LocalWrite && !g.Memory.Write(at, part, false) || need == 0 && !g.Memory.Read(part, at) {
			return false
		}
		data, offset = data[len(part):], 0
	}
	return true
}
