package memory

import "runtime/debug"

// Visit is Read with no copy: it lets look read the whole span where it lies.
func (s Span) Visit(look func([]byte)) bool {
	if !s.region.enter(s.Bytes) {
		return false
	}
	defer s.region.leave(debug.SetPanicOnFault(true))
	look(s.Bytes)
	return s.region.confirm(s.Bytes)
}
