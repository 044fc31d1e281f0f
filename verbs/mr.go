package verbs

import (
	"github.com/xroce/xroce/internal/rdma/memory"
	"github.com/xroce/xroce/maps"
)

// MR is a memory region: memory that work requests and peers may use.
type MR struct {
	dev     *Device
	grant   grant
	block   *block // nil for ordinary memory
	windows int
	closed  bool
}

// Alloc returns an MR of size zeroed bytes of device memory. XDP serves WRITEs,
// atomics and short READs on it with no help from the process.
func (pd *PD) Alloc(size int, access Access) (*MR, error) {
	if err := within("an allocation", size, "MaxAlloc", MaxAlloc); err != nil {
		return nil, err
	}
	if err := checkAccess(access); err != nil {
		return nil, err
	}
	b, err := pd.dev.memory.alloc(size)
	if err != nil {
		return nil, err
	}
	defer pd.dev.memory.release(b)
	return pd.Register(b.bytes, access)
}

// Register returns an MR of any memory, from Go's heap, mmap or C. It touches and
// pins nothing. Without OnDemand the memory must stay mapped until Close. Bytes
// of an MR from Alloc remain device memory.
func (pd *PD) Register(mem []byte, access Access) (*MR, error) {
	return pd.RegisterAt(mem, uint64(memory.Address(mem)), access)
}

// RegisterAt is Register with the address by which the first byte is known.
func (pd *PD) RegisterAt(mem []byte, iova uint64, access Access) (*MR, error) {
	d := pd.dev
	g, b, err := pd.describe(mem, iova, access)
	if err != nil {
		return nil, err
	}
	mr := &MR{dev: d, grant: g, block: b}
	if err = d.enterOpen(&pd.closed); err == nil {
		defer d.mu.Unlock()
		err = d.newKey(&mr.grant)
	}
	if err != nil {
		d.memory.release(b)
		g.pages.Close()
		return nil, err
	}
	d.publish(&mr.grant)
	pd.users++
	return mr, nil
}

func checkAccess(access Access) error {
	switch {
	case access&^anyAccess != 0:
		return errorf(ErrInvalid, "access flags %#x are unknown", uint32(access&^anyAccess))
	case access&(RemoteWrite|RemoteAtomic) != 0 && access&LocalWrite == 0:
		return errorf(ErrInvalid, "RemoteWrite and RemoteAtomic need LocalWrite too")
	default:
		return nil
	}
}

// describe checks a registration and returns its grant, without a key.
func (pd *PD) describe(mem []byte, iova uint64, access Access) (grant, *block, error) {
	if err := checkAccess(access); err != nil {
		return grant{}, nil, err
	}
	if access&ZeroBased != 0 {
		iova = 0
	}
	if len(mem) > 0 && iova+uint64(len(mem)-1) < iova {
		return grant{}, nil, errorf(ErrInvalid, "%d bytes at address %#x run past the end of the address space", len(mem), iova)
	}
	if access&RemoteFlushPersistent != 0 {
		if backed, err := memory.FileBacked(mem); err != nil {
			return grant{}, nil, err
		} else if !backed {
			return grant{}, nil, errorf(ErrInvalid, "RemoteFlushPersistent needs a shared mapping of a file")
		}
	}
	g := grant{pd: pd, access: access, iova: iova, pages: memory.Untracked(mem)}
	g.memory = g.pages.Span()
	if len(mem) == 0 {
		return g, nil, nil
	}
	b, base, err := pd.dev.memory.share(mem)
	g.inDevice, g.base = b != nil, base
	if err == nil && b == nil && access&OnDemand == 0 {
		if g.pages, err = pd.dev.space.Register(mem); err == nil {
			g.memory = g.pages.Span()
		}
	}
	return g, b, err
}

// Reregister changes the MR's PD, memory, address and rights, and keeps its key.
// If it fails, the MR is as it was. No other call on the MR may run meanwhile.
func (mr *MR) Reregister(pd *PD, mem []byte, iova uint64, access Access) error {
	d := mr.dev
	if pd.dev != d {
		return errorf(ErrInvalid, "the PD belongs to another device")
	}
	g, unused, err := pd.describe(mem, iova, access)
	if err != nil {
		return err
	}
	unusedPages := g.pages
	defer func() {
		d.memory.release(unused)
		unusedPages.Close()
	}()
	if err := d.enterOpen(&mr.closed); err != nil {
		return err
	}
	defer d.leave()
	if pd.closed {
		return errorf(ErrClosed, "the PD is closed")
	}
	if err := mr.revoke(); err != nil {
		return err
	}
	g.key = mr.grant.key
	unusedPages = mr.grant.pages
	mr.grant, mr.block, unused = g, unused, mr.block
	d.publish(&mr.grant)
	pd.users++
	return nil
}

// Close deregisters the MR. Once it returns, no packet touches the memory.
func (mr *MR) Close() error {
	d := mr.dev
	if d.enterOpen(&mr.closed) != nil {
		return nil
	}
	defer d.leave()
	if err := mr.revoke(); err != nil {
		return err
	}
	d.keys.remove(maps.KeyIndex(mr.grant.key))
	d.memory.release(mr.block)
	mr.grant.pages.Close()
	mr.closed = true
	return nil
}

func (mr *MR) revoke() error {
	d := mr.dev
	if mr.windows > 0 {
		d.drain(d.now()) // a peer may just have invalidated them
	}
	if mr.windows > 0 {
		return errorf(ErrBusy, "%d windows are still bound to the MR", mr.windows)
	}
	d.revoke(&mr.grant)
	mr.grant.pd.users--
	return nil
}

// Bytes returns the memory. That of an MR from Alloc is valid until Close.
func (mr *MR) Bytes() []byte { return mr.grant.memory.Bytes }

// Key returns the key, for local and remote use.
func (mr *MR) Key() Key { return mr.grant.key }

// Addr returns the address of the first byte.
func (mr *MR) Addr() uint64 { return mr.grant.iova }

// Slice returns length bytes from offset, for a work request. Work on a range
// that is not in the MR fails with ErrLocalProtection.
func (mr *MR) Slice(offset, length int) Buffer {
	return Buffer{Addr: mr.grant.iova + uint64(offset), Len: length, Key: mr.grant.key}
}

// Region returns what a peer needs to reach the MR.
func (mr *MR) Region() Region { return mr.grant.region() }

func (g *grant) region() Region {
	return Region{Addr: g.iova, Len: uint64(len(g.memory.Bytes)), Key: g.key}
}
