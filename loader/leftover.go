package loader

import "github.com/xroce/xroce/internal/hostnet/rtlink"

// HasLeftover reports whether an interface of the calling thread's network namespace
// runs xroce's program. It says no if this process may not know, and makes a bpf call
// only where it may and some program is there.
func HasLeftover(index int) bool {
	link, err := rtlink.Read(nil, index)
	if err != nil || !rtlink.Hooked(link) {
		return false
	}
	if CheckPrivileges() != nil {
		return rtlink.Marked(link)
	}
	state, _ := findState(index)
	defer state.close()
	return state != nil
}
