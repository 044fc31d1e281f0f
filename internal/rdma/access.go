package rdma

import "github.com/xroce/xroce/internal/rdma/memory"

// Access is a set of rights to memory. The values are those of libibverbs.
type Access uint32

// The rights.
const (
	LocalWrite Access = 1 << iota
	RemoteWrite
	RemoteRead
	RemoteAtomic
	BindWindows
	ZeroBased
	OnDemand
	_
	RemoteFlushGlobal
	RemoteFlushPersistent

	RemoteAccess = RemoteWrite | RemoteRead | RemoteAtomic | RemoteFlushGlobal | RemoteFlushPersistent
	AnyAccess    = RemoteAccess | LocalWrite | BindWindows | ZeroBased | OnDemand
)

// Check says why no MR can have the rights, if none can.
func (access Access) Check() error {
	switch {
	case access&^AnyAccess != 0:
		return Errorf(ErrInvalid, "access flags %#x are unknown", uint32(access&^AnyAccess))
	case access&(RemoteWrite|RemoteAtomic) != 0 && access&LocalWrite == 0:
		return Errorf(ErrInvalid, "RemoteWrite and RemoteAtomic need LocalWrite too")
	default:
		return nil
	}
}

// CheckRegistration says why the memory cannot be an MR on those terms, if it cannot.
func CheckRegistration(mem []byte, iova uint64, access Access) error {
	if err := access.Check(); err != nil {
		return err
	}
	if len(mem) > 0 && iova+uint64(len(mem)-1) < iova {
		return Errorf(ErrInvalid, "%d bytes at address %#x run past the end of the address space", len(mem), iova)
	}
	if access&RemoteFlushPersistent == 0 {
		return nil
	}
	backed, err := memory.FileBacked(mem)
	if err == nil && !backed {
		return Errorf(ErrInvalid, "RemoteFlushPersistent needs a shared mapping of a file")
	}
	return err
}
