package verbs

import (
	"sync/atomic"

	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/maps"
)

// grant is what a key gives access to: the library's side of a maps.Key.
type grant struct {
	key        Key
	generation uint32
	live       bool
	pd         *PD
	access     Access
	iova       uint64
	memory     memory.Span
	pages      *memory.Region
	// inDevice says that base is a place in device memory.
	inDevice bool
	base     maps.Address
	// window is set if this is not an MR's.
	window *Window
}

// newKey gives the grant a record, and a key with every other bit random.
func (d *Device) newKey(g *grant) error {
	index, err := d.keys.add(g)
	if err != nil {
		return err
	}
	const indexBits = Key(MaxKeys-1) << 8
	for g.key == 0 {
		g.key = Key(random())&^indexBits | Key(index)<<8
	}
	return nil
}

// publish lets XDP use a grant that is not live.
func (d *Device) publish(g *grant) {
	record := &d.state.Keys[maps.KeyIndex(g.key)]
	g.generation, g.live = record.Generation+1, true
	record.Key, record.Generation, record.Pd = uint32(g.key), g.generation, g.pd.id
	record.Iova, record.Length = g.iova, uint64(len(g.memory.Bytes))
	record.Base, record.Parent, record.Qp = uint64(memory.Address(g.memory.Bytes)), 0, 0

	access := uint32(g.access) | maps.AccessLive
	if g.inDevice {
		access |= maps.AccessDeviceMemory
		record.Base = uint64(g.base)
	}
	if w := g.window; w != nil {
		record.Parent = uint32(w.parent.grant.key)
		if w.qp != nil {
			access |= maps.AccessOneQP
			record.Qp = uint32(w.qp.index)
		}
	}
	atomic.StoreUint32(&record.Access, access)
}

// revoke returns once no packet can touch the grant's memory. What XDP had
// accepted by then is executed first; READ responses still to be sent are not.
func (d *Device) revoke(g *grant) {
	if g.live {
		atomic.StoreUint32(&d.state.Keys[maps.KeyIndex(g.key)].Access, 0)
		d.fence()
		g.live = false
	}
}

// current returns the grant that XDP checked, unless it has been revoked since.
func (d *Device) current(key Key, generation uint32) *grant {
	if g := d.keys.entries[maps.KeyIndex(key)]; g != nil && g.live && g.generation == generation {
		return g
	}
	return nil
}

// covers reports whether the grant holds a range.
func (g *grant) covers(addr, length uint64) bool {
	size := uint64(len(g.memory.Bytes))
	return addr >= g.iova && addr-g.iova <= size && length <= size-(addr-g.iova)
}

// lookUp checks a buffer of a work request. Windows are for peers only.
func (pd *PD) lookUp(b *Buffer, need Access) *grant {
	g := pd.dev.keys.entries[maps.KeyIndex(b.Key)]
	if g == nil || !g.live || g.key != b.Key || g.pd != pd || g.window != nil ||
		g.access&need != need || !g.covers(b.Addr, uint64(b.Len)) {
		return nil
	}
	return g
}

// usable reports whether every buffer passes lookUp.
func (pd *PD) usable(buffers []Buffer, need Access) bool {
	for i := range buffers {
		if pd.lookUp(&buffers[i], need) == nil {
			return false
		}
	}
	return true
}

// gather fills dst from the buffers, starting offset bytes into them.
func (pd *PD) gather(dst []byte, buffers []Buffer, offset uint32) bool {
	return pd.transfer(dst, buffers, int(offset), 0)
}

// scatter is the reverse of gather.
func (pd *PD) scatter(buffers []Buffer, offset uint32, src []byte) bool {
	return pd.transfer(src, buffers, int(offset), LocalWrite)
}

// transfer looks keys up afresh, so that an MR is never touched once it is closed.
func (pd *PD) transfer(data []byte, buffers []Buffer, offset int, need Access) bool {
	for i := 0; len(data) > 0; i++ {
		b := &buffers[i]
		if offset >= b.Len {
			offset -= b.Len
			continue
		}
		g := pd.lookUp(b, need)
		if g == nil {
			return false
		}
		at, part := b.Addr-g.iova+uint64(offset), data[:min(len(data), b.Len-offset)]
		if need == LocalWrite && !g.memory.Write(at, part, false) || need == 0 && !g.memory.Read(part, at) {
			return false
		}
		data, offset = data[len(part):], 0
	}
	return true
}
