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
	file fileID
	// sharesFile says that it is shared, and of a file that has a name.
	shared, sharesFile bool
	// random says that it has the advice MADV_RANDOM. Only smaps tells.
	random bool
}

func (m *mapping) anonymous() bool { return m.file.device == 0 }

// fileID is the same for every mapping that has the same bytes of a file at the same addresses.
type fileID struct {
	// device is 0 for private anonymous memory.
	device, inode uint64
	// origin is the address that the start of the file would have.
	origin uintptr
}

// mappingTable reads either file. Reading again reuses its memory.
type mappingTable struct {
	file *os.File
	text []byte
}

func (t *mappingTable) read() error {
	t.text = t.text[:0]
	for {
		t.text = slices.Grow(t.text, int(pageSize))
		n, err := t.file.ReadAt(t.text[len(t.text):cap(t.text)], int64(len(t.text)))
		t.text = t.text[:len(t.text)+n]
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// all yields the mappings, by address.
func (t *mappingTable) all(yield func(mapping) bool) {
	var m mapping
	for line := range bytes.Lines(t.text) {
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

// parseMapping reads "start-end permissions offset major:minor inode name".
func parseMapping(line []byte) (m mapping) {
	next := func(separator byte) []byte {
		field, rest, _ := bytes.Cut(line, []byte{separator})
		line = rest
		return field
	}
	number := func(separator byte, base int) uint64 {
		n, _ := strconv.ParseUint(string(next(separator)), base, 64) // the kernel wrote it
		return n
	}
	m.start = uintptr(number('-', 16))
	m.end = uintptr(number(' ', 16))
	shared := bytes.HasSuffix(next(' '), []byte("s"))
	m.file.origin = m.start - uintptr(number(' ', 16))
	m.file.device = number(':', 16) << 32
	m.file.device |= number(' ', 16)
	m.file.inode = number(' ', 10)
	// Anonymous shared memory shows as a file that has been deleted.
	m.sharesFile = shared && bytes.HasPrefix(bytes.TrimLeft(line, " "), []byte("/")) && !bytes.HasSuffix(line, []byte(" (deleted)\n"))
	m.shared = shared
	return m
}

// FileBacked reports whether every byte is in a shared mapping of a file that has a
// name, so that Sync makes it last.
func FileBacked(mem []byte) (bool, error) {
	text, err := os.ReadFile("/proc/self/maps")
	if err != nil {
		return false, fmt.Errorf("list the process's mappings: %w", err)
	}
	left := extentOf(mem)
	for m := range (&mappingTable{text: text}).all {
		if m.sharesFile && m.start <= left.start && left.start < m.end {
			left.start = m.end
		}
	}
	return left.start >= left.end, nil
}
