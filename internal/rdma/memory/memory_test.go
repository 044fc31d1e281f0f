package memory_test

import (
	"bytes"
	"os"
	"path/filepath"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/rdma/memory"
)

var page = os.Getpagesize()

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func mapPages(t *testing.T, fd, flags int) []byte {
	mem, err := unix.Mmap(fd, 0, 2*page, unix.PROT_READ|unix.PROT_WRITE, flags)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(mem)) })
	return mem
}

func newFile(t *testing.T) *os.File {
	file, err := os.Create(filepath.Join(t.TempDir(), "file"))
	check(t, err)
	t.Cleanup(func() { check(t, file.Close()) })
	check(t, file.Truncate(int64(2*page)))
	return file
}

// The end of a message is stored apart from the rest, in a way that depends on its alignment.
func TestWriteAtEveryAlignment(t *testing.T) {
	for offset := range 16 {
		for length := range 25 {
			span := memory.Untracked(make([]byte, 48)).Span()
			want, got := make([]byte, 48), make([]byte, 48)
			pattern.Seed(1).Fill(want[offset:][:length])
			if !span.Write(uint64(offset), want[offset:][:length], true) || !span.Read(got, 0) || !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at %d: % x", length, offset, got)
			}
		}
	}
}

func TestAccessSurvivesMissingPages(t *testing.T) {
	for name, withGap := range map[string]func() []byte{
		"protected": func() []byte {
			mem := mapPages(t, -1, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
			check(t, unix.Mprotect(mem[page:], unix.PROT_NONE))
			return mem
		},
		"past the end of a file": func() []byte {
			file := newFile(t)
			check(t, file.Truncate(int64(page)))
			return mapPages(t, int(file.Fd()), unix.MAP_SHARED)
		},
	} {
		span := memory.Untracked(withGap()).Span()
		for offset, want := range map[uint64]bool{uint64(page - 8): true, uint64(page): false} {
			_, added := span.FetchAdd(offset, 1)
			_, swapped := span.CompareSwap(offset, 1, 2)
			read, written := span.Read(make([]byte, 16), offset-8), span.Write(offset-8, make([]byte, 16), true)
			if added != want || swapped != want || read != want || written != want {
				t.Errorf("%s, at %d: add %t, swap %t, read %t, write %t", name, offset, added, swapped, read, written)
			}
		}
	}
}

func TestFileBacked(t *testing.T) {
	file, deleted := newFile(t), newFile(t)
	check(t, os.Remove(deleted.Name()))
	for name, mem := range map[string][]byte{
		"shared file":      mapPages(t, int(file.Fd()), unix.MAP_SHARED)[1:],
		"private file":     mapPages(t, int(file.Fd()), unix.MAP_PRIVATE),
		"deleted file":     mapPages(t, int(deleted.Fd()), unix.MAP_SHARED),
		"shared anonymous": mapPages(t, -1, unix.MAP_SHARED|unix.MAP_ANONYMOUS),
		"heap":             make([]byte, page),
	} {
		if backed, err := memory.FileBacked(mem); err != nil || backed != (name == "shared file") {
			t.Errorf("%s: %t, %v", name, backed, err)
		}
	}
}
