package memory

import (
	"bytes"
	"runtime"
	"sync"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The new pages are in place before the call that maps them returns, and before the
// goroutine that watches for reports has run.
func TestAccessDuringTheCallThatReplacesItsPages(t *testing.T) {
	accesses := map[string]func(Span) bool{
		"read":  func(s Span) bool { return s.Read(make([]byte, 8), 0) },
		"write": func(s Span) bool { return s.Write(0, []byte("the peer"), true) },
		"add":   func(s Span) bool { _, ok := s.FetchAdd(0, 1); return ok },
		"swap":  func(s Span) bool { _, ok := s.CompareSwap(0, 0, 1); return ok },
	}
	const rights, kind = unix.PROT_READ | unix.PROT_WRITE, unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	for name, access := range accesses {
		t.Run(name, func(t *testing.T) {
			mem, err := unix.Mmap(-1, 0, int(pageSize), rights, kind)
			if err != nil {
				t.Fatal(err)
			}
			var space Space
			defer space.Close()
			region, err := space.Register(mem)
			if err != nil || region.tracker.reports == nil {
				t.Fatalf("the memory is not followed by userfaultfd: %v", err)
			}
			region.tracker.sync()

			process.mu.Lock() // keeps the report unread
			var calls sync.WaitGroup
			calls.Go(func() {
				if _, err := unix.MmapPtr(-1, 0, unsafe.Pointer(&mem[0]), pageSize, rights, kind|unix.MAP_FIXED); err != nil {
					t.Error(err)
				}
			})
			for !region.tracker.reports.ready() {
				runtime.Gosched()
			}
			started := make(chan struct{})
			calls.Go(func() {
				close(started)
				if access(region.Span()) {
					t.Error("the access has succeeded")
				}
			})
			<-started
			process.mu.Unlock()
			calls.Wait()
			if !bytes.Equal(mem, make([]byte, pageSize)) {
				t.Error("the later mapping has changed")
			}
		})
	}
}
