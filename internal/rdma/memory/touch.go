package memory

// touch is an atomic store to a byte that leaves it as it is. sync/atomic has none for
// bytes, and under the race detector it runs where a fault cannot be recovered.
//
//go:noescape
func touch(b *byte)

// touchPages faults in every page of b for writing.
func touchPages(b []byte) {
	for at := uintptr(0); at < uintptr(len(b)); at += pageSize - (Address(b)+at)&(pageSize-1) {
		touch(&b[at])
	}
}
