package verbs

import (
	"github.com/xroce/xroce/internal/provider"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/rdma/memory"
)

// MR is a memory region: memory that work requests and peers may use.
type MR struct {
	dev     *Device
	pd      *PD
	grant   rdma.Grant
	backing backing
	closed  bool
}

// backing is what an MR holds of its memory.
type backing struct {
	region *memory.Region
	block  provider.Block // nil for ordinary memory
}

func (b *backing) release() {
	b.region.Close()
	if b.block != nil {
		b.block.Release()
	}
}

// Alloc returns an MR of size zeroed bytes of device memory. XDP serves WRITEs,
// atomics and short READs on it with no help from the process.
func (pd *PD) Alloc(size int, access Access) (*MR, error) {
	if err := within("an allocation", size, "MaxAlloc", pd.dev.limits.MaxAlloc); err != nil {
		return nil, err
	}
	if err := rdma.Access(access).Check(); err != nil {
		return nil, err
	}
	block, err := pd.dev.provider.Alloc(size)
	if err != nil {
		return nil, err
	}
	defer block.Release()
	return pd.Register(block.Bytes(), access)
}

// Register returns an MR of any memory, from Go's heap, mmap or C. It touches and
// pins nothing. Pages that are unmapped or replaced before Close leave the MR, and
// work that needs them fails. Bytes of an MR from Alloc remain device memory.
func (pd *PD) Register(mem []byte, access Access) (*MR, error) {
	return pd.RegisterAt(mem, uint64(memory.Address(mem)), access)
}

// RegisterAt is Register with the address by which the first byte is known.
func (pd *PD) RegisterAt(mem []byte, iova uint64, access Access) (*MR, error) {
	d := pd.dev
	scope, backing, err := pd.describe(mem, iova, access)
	if err != nil {
		return nil, err
	}
	mr := &MR{dev: d, pd: pd, backing: backing}
	if err = d.enter(&pd.closed); err == nil {
		defer d.engine.Unlock()
		err = d.keys.Register(&mr.grant, scope)
	}
	if err != nil {
		backing.release()
		return nil, err
	}
	pd.users++
	return mr, nil
}

// describe checks a registration, and takes hold of its memory.
func (pd *PD) describe(mem []byte, iova uint64, access Access) (scope rdma.Scope, b backing, err error) {
	if access&ZeroBased != 0 {
		iova = 0
	}
	if err := rdma.CheckRegistration(mem, iova, rdma.Access(access)); err != nil {
		return scope, b, err
	}
	if len(mem) > 0 {
		if b.block, err = pd.dev.provider.Share(mem); err != nil {
			return scope, b, err
		}
	}
	if b.block != nil || access&OnDemand != 0 {
		b.region = memory.Untracked(mem)
	} else if b.region, err = pd.dev.keys.Space.Register(mem); err != nil {
		return scope, b, err
	}
	scope = rdma.Scope{PD: pd.id, Access: rdma.Access(access), IOVA: iova, Memory: b.region.Span()}
	if b.block != nil {
		scope.Base = b.block.Address()
	}
	return scope, b, nil
}

// Reregister changes the MR's PD, memory, address and rights, and keeps its key.
// If it fails, the MR is as it was. No other call on the MR may run meanwhile.
func (mr *MR) Reregister(pd *PD, mem []byte, iova uint64, access Access) error {
	d := mr.dev
	if pd == nil || pd.dev != d {
		return rdma.Errorf(ErrInvalid, "the PD must be one of the MR's device")
	}
	scope, unused, err := pd.describe(mem, iova, access)
	if err != nil {
		return err
	}
	defer unused.release()
	if err := d.enter(&mr.closed); err != nil {
		return err
	}
	defer d.engine.Leave()
	if pd.closed {
		return rdma.Errorf(ErrClosed, "the PD is closed")
	}
	if err := d.keys.Reregister(&mr.grant, scope); err != nil {
		return err
	}
	mr.backing, unused = unused, mr.backing
	mr.pd.users--
	mr.pd = pd
	pd.users++
	return nil
}

// Close deregisters the MR. Once it returns, no packet touches the memory.
func (mr *MR) Close() error {
	d := mr.dev
	if d.enter(&mr.closed) != nil {
		return nil
	}
	defer d.engine.Leave()
	if err := d.keys.Deregister(&mr.grant); err != nil {
		return err
	}
	mr.backing.release()
	mr.pd.users--
	mr.closed = true
	return nil
}

// Bytes returns the memory. That of an MR from Alloc is valid until Close.
func (mr *MR) Bytes() []byte { return mr.grant.Memory.Bytes }

// Key returns the key, for local and remote use.
func (mr *MR) Key() Key { return mr.grant.Key() }

// Addr returns the address of the first byte.
func (mr *MR) Addr() uint64 { return mr.grant.IOVA }

// Slice returns length bytes from offset, for a work request. Work on a range
// that is not in the MR fails with ErrLocalProtection.
func (mr *MR) Slice(offset, length int) Buffer {
	return Buffer{Addr: mr.Addr() + uint64(offset), Len: length, Key: mr.Key()}
}

// Region returns what a peer needs to reach the MR.
func (mr *MR) Region() Region { return regionOf(&mr.grant) }

func regionOf(g *rdma.Grant) Region {
	return Region{Addr: g.IOVA, Len: uint64(len(g.Memory.Bytes)), Key: g.Key()}
}
