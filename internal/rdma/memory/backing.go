package memory

import (
	"fmt"
	"os"
	"strings"
)

// FileBacked reports whether every byte of the span is in a shared mapping of a
// file that has a name, so that Sync makes it last.
func (s Span) FileBacked() (bool, error) {
	table, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return false, fmt.Errorf("list the process's mappings: %w", err)
	}
	next, end := s.Address(), s.Address()+uintptr(len(s.Bytes))
	for line := range strings.Lines(string(table)) {
		var from, to uintptr
		var permissions string
		if _, err := fmt.Sscanf(line, "%x-%x %s", &from, &to, &permissions); err != nil {
			return false, fmt.Errorf("read mapping %q: %w", line, err)
		}
		// Anonymous shared memory shows as a file that has been deleted.
		if from <= next && next < to && strings.HasSuffix(permissions, "s") &&
			strings.Contains(line, " /") && !strings.HasSuffix(line, " (deleted)\n") {
			next = to
		}
	}
	return next >= end, nil
}
