package main

import (
	"slices"
	"strings"

	"github.com/prometheus/procfs"

	"github.com/xroce/xroce/internal/namespace/holders"
)

// A namespaceWatch notices that nothing but background agents is left of a network
// namespace, as when its container has ended. They would keep it and its interfaces
// alive for ever, where nobody can reach them.
type namespaceWatch struct {
	inode uint64
	// holder is the last that was found, which spares a search while it lasts.
	holder holders.Holder
}

func (w *namespaceWatch) abandoned() bool {
	if w.holder.Holds() && w.counts(w.holder) || !holders.Complete() {
		return false
	}
	// One search can miss a process that hands on to its child meanwhile.
	for range 3 {
		if w.search() {
			return false
		}
	}
	return true
}

// search reports whether there may be a holder.
func (w *namespaceWatch) search() bool {
	all, err := holders.All()
	if err != nil {
		return true
	}
	for h := range all {
		if w.counts(h) {
			w.holder = h
			return true
		}
	}
	return false
}

func (w *namespaceWatch) counts(h holders.Holder) bool {
	return h.Namespace == w.inode && (h.Mount || !inBackground(h.PID))
}

// inBackground reports whether a process is a supervisor, or was started by one.
func inBackground(pid int) bool {
	process, err := procfs.NewProc(pid)
	if err != nil {
		return false
	}
	environment, _ := process.Environ() // one that cannot be read is somebody else's
	return slices.ContainsFunc(environment, func(entry string) bool { return strings.HasPrefix(entry, roleVariable+"=") })
}
