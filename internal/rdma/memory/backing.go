package memory

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
)

// A mapping is an entry of /proc/self/maps or smaps.
type mapping struct {
	extent
	// sharesFile says that it is a shared mapping of a file that has a name.
	sharesFile bool
	// random says that it has the advice MADV_RANDOM. Only smaps tells.
	random bool
}

// mappingTable is the text of either file. Reading again reuses its memory.
type mappingTable []byte

func (t *mappingTable) read(file *os.File) error {
	*t = (*t)[:0]
	for {
		*t = slices.Grow(*t, int(pageSize))
		n, err := file.ReadAt((*t)[len(*t):cap(*t)], int64(len(*t)))
		*t = (*t)[:len(*t)+n]
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// all yields the mappings, by address.
func (t mappingTable) all(yield func(mapping) bool) {
	var m mapping
	for line := range bytes.Lines(t) {
		// The names of smaps' fields start with a capital, and addresses never do.
		if line[0] >= 'A' && line[0] <= 'Z' {
			m.random = m.random || bytes.HasPrefix(line, []byte("VmFlags:")) && bytes.Contains(line, []byte(" rr"))
			continue
		}
		if m.end != 0 && !yield(m) {
			return
		}
		m = parseMapping(line)
	}
	yield(m)
}

func parseMapping(line []byte) mapping {
	from, rest, _ := bytes.Cut(line, []byte("-"))
	to, rest, _ := bytes.Cut(rest, []byte(" "))
	permissions, rest, _ := bytes.Cut(rest, []byte(" "))
	start, _ := strconv.ParseUint(string(from), 16, 64) // the kernel wrote them
	end, _ := strconv.ParseUint(string(to), 16, 64)
	// Anonymous shared memory shows as a file that has been deleted.
	named := bytes.Contains(rest, []byte(" /")) && !bytes.HasSuffix(rest, []byte(" (deleted)\n"))
	return mapping{extent: extent{uintptr(start), uintptr(end)}, sharesFile: named && bytes.HasSuffix(permissions, []byte("s"))}
}

// FileBacked reports whether every byte is in a shared mapping of a file that has a
// name, so that Sync makes it last.
func FileBacked(mem []byte) (bool, error) {
	table, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return false, fmt.Errorf("list the process's mappings: %w", err)
	}
	left := extentOf(mem)
	for m := range mappingTable(table).all {
		if m.sharesFile && m.start <= left.start && left.start < m.end {
			left.start = m.end
		}
	}
	return left.start >= left.end, nil
}
