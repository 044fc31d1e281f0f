package memory_test

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rdma/memory"
)

const (
	readWrite = unix.PROT_READ | unix.PROT_WRITE
	anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS

	refuseVariable = "XROCE_TEST_REFUSE_USERFAULTFD"
)

func TestMain(m *testing.M) {
	if os.Getenv(refuseVariable) != "" {
		refuseUserfaultfd()
	}
	m.Run()
}

// refuseUserfaultfd does what Docker's default profile does.
func refuseUserfaultfd() {
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS},
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_USERFAULTFD, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	_ = unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, _ = unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program)))
	if _, _, errno := unix.Syscall(unix.SYS_USERFAULTFD, 1, 0, 0); errno != unix.EPERM {
		panic("userfaultfd is still allowed")
	}
}

func TestWithoutUserfaultfd(t *testing.T) {
	again := exec.CommandContext(t.Context(), "/proc/self/exe", "-test.v", "-test.timeout=2m", "-test.run", "^TestRegion")
	again.Env = append(os.Environ(), refuseVariable+"=1")
	if out, err := again.CombinedOutput(); err != nil || !strings.Contains(string(out), "--- PASS: TestRegion") {
		t.Errorf("%v\n%s", err, out)
	}
}

// mapAt replaces whatever is at mem.
func mapAt(t *testing.T, mem []byte, fd, flags int) {
	t.Helper()
	_, err := unix.MmapPtr(fd, 0, unsafe.Pointer(&mem[0]), uintptr(len(mem)), readWrite, flags|unix.MAP_FIXED)
	check(t, err)
}

func reserve(t *testing.T, pages int) []byte {
	t.Helper()
	mem, err := unix.Mmap(-1, 0, pages*page, readWrite, anonymous|unix.MAP_NORESERVE)
	check(t, err)
	t.Cleanup(func() { check(t, unix.Munmap(mem)) })
	return mem
}

func register(t *testing.T, space *memory.Space, mem []byte) memory.Span {
	t.Helper()
	region, err := space.Register(mem)
	check(t, err)
	t.Cleanup(region.Close)
	return region.Span()
}

// reaches tries every kind of access on one word, and requires that they agree.
func reaches(t *testing.T, space *memory.Space, span memory.Span, offset int) bool {
	t.Helper()
	at := uint64(offset)
	space.Recheck()
	written := span.Write(at, []byte("the peer"), true)
	_, added := span.FetchAdd(at, 1)
	_, swapped := span.CompareSwap(at, 0, 1)
	if read := span.Read(make([]byte, 8), at); read != written || added != written || swapped != written {
		t.Errorf("read %t, write %t, add %t, swap %t", read, written, added, swapped)
	}
	return written
}

func TestRegionLosesReplacedPages(t *testing.T) {
	kinds := map[string]func(*testing.T, []byte){
		"private":   func(t *testing.T, mem []byte) { mapAt(t, mem, -1, anonymous) },
		"populated": func(t *testing.T, mem []byte) { mapAt(t, mem, -1, anonymous|unix.MAP_POPULATE) },
		"shared":    func(t *testing.T, mem []byte) { mapAt(t, mem, -1, unix.MAP_SHARED|unix.MAP_ANONYMOUS) },
		"file": func(t *testing.T, mem []byte) {
			file := newFile(t)
			check(t, file.Truncate(int64(len(mem))))
			mapAt(t, mem, int(file.Fd()), unix.MAP_SHARED)
		},
		"moved": func(t *testing.T, mem []byte) {
			from, err := unix.MmapPtr(-1, 0, nil, uintptr(len(mem)), readWrite, anonymous|unix.MAP_POPULATE)
			check(t, err)
			_, err = unix.MremapPtr(from, uintptr(len(mem)), unsafe.Pointer(&mem[0]), uintptr(len(mem)), unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
			check(t, err)
		},
	}
	for first, mapFirst := range kinds {
		for later, mapLater := range kinds {
			t.Run(first+" by "+later, func(t *testing.T) {
				var space memory.Space
				mem := reserve(t, 3)
				mapFirst(t, mem)
				span := register(t, &space, mem)
				for range 3 {
					if !reaches(t, &space, span, page) {
						t.Fatal("the region does not reach its own memory")
					}
				}
				middle := mem[page:][:page]
				mapLater(t, middle)
				if reaches(t, &space, span, page) || span.Write(uint64(page-8), make([]byte, 16), true) || span.Intact() {
					t.Error("the region reaches the later mapping")
				}
				if !bytes.Equal(middle, make([]byte, page)) {
					t.Error("the later mapping has changed")
				}
				if !reaches(t, &space, span, 0) || !reaches(t, &space, span, 2*page) {
					t.Error("the region has lost pages that are still mapped")
				}
			})
		}
	}
}

func TestRegionOfALaterMapping(t *testing.T) {
	var space memory.Space
	mem := reserve(t, 1)
	stale, err := space.Register(mem)
	check(t, err)
	mapAt(t, mem, -1, anonymous)
	fresh := register(t, &space, mem)
	if reaches(t, &space, stale.Span(), 0) || !reaches(t, &space, fresh, 0) {
		t.Error("the two regions are confused")
	}
	stale.Close()
	if !reaches(t, &space, fresh, 0) {
		t.Error("closing the stale region has ended the fresh one")
	}
	mapAt(t, mem, -1, anonymous)
	if reaches(t, &space, fresh, 0) {
		t.Error("closing the stale region has left the fresh one untracked")
	}
}

func TestRegionOutlivesOneThatOverlapsIt(t *testing.T) {
	var space, otherSpace memory.Space
	mem := reserve(t, 3)
	kept := register(t, &space, mem[page+8:])
	other, err := otherSpace.Register(mem[:page+8])
	check(t, err)
	other.Close()
	if !reaches(t, &space, kept, 0) {
		t.Error("the shared page is lost")
	}
	mapAt(t, mem, -1, anonymous)
	if reaches(t, &space, kept, 0) {
		t.Error("the shared page is no longer tracked")
	}
}

func TestRegionOfSystemVMemory(t *testing.T) {
	var space memory.Space
	mem := reserve(t, 1)
	id, err := unix.SysvShmGet(unix.IPC_PRIVATE, page, 0o600)
	check(t, err)
	const remap = 0o40000
	_, err = unix.SysvShmAttach(id, memory.Address(mem), remap)
	check(t, err)
	_, err = unix.SysvShmCtl(id, unix.IPC_RMID, nil)
	check(t, err)
	span := register(t, &space, mem)
	if !reaches(t, &space, span, 0) {
		t.Fatal("the region does not reach its own memory")
	}
	check(t, unix.SysvShmDetach(mem))
	mapAt(t, mem, -1, anonymous)
	if reaches(t, &space, span, 0) {
		t.Error("the region reaches the later mapping")
	}
}

func TestRegionKeepsAFileThatIsAdvised(t *testing.T) {
	var space memory.Space
	mem := mapPages(t, int(newFile(t).Fd()), unix.MAP_SHARED)
	span := register(t, &space, mem)
	check(t, unix.Madvise(mem, unix.MADV_SEQUENTIAL))
	if !reaches(t, &space, span, 0) {
		t.Error("the region has lost its file")
	}
}

// A file system may give a new file the inode number of one that has just been deleted.
func TestRegionOfADeletedFile(t *testing.T) {
	var space memory.Space
	mem, path := reserve(t, 1), filepath.Join(t.TempDir(), "file")
	mapFile := func() {
		file, err := os.Create(path)
		check(t, err)
		check(t, errors.Join(file.Truncate(int64(page)), os.Remove(path)))
		mapAt(t, mem, int(file.Fd()), unix.MAP_SHARED)
		check(t, errors.Join(unix.Madvise(mem, unix.MADV_RANDOM), file.Close()))
	}
	mapFile()
	span := register(t, &space, mem)
	mapAt(t, mem, -1, anonymous)
	mapFile()
	if reaches(t, &space, span, 0) {
		t.Error("the region reaches the later file")
	}
}

func TestRegionWithAHoleIsRefused(t *testing.T) {
	var space memory.Space
	mem := reserve(t, 3)
	check(t, unix.MunmapPtr(unsafe.Pointer(&mem[page]), uintptr(page)))
	_, err := space.Register(mem)
	mapAt(t, mem, -1, anonymous)
	if !errors.Is(err, unix.EFAULT) {
		t.Errorf("got %v", err)
	}
}

func TestRegionReplacedWhole(t *testing.T) {
	for _, pages := range []int{1, 2, 64} {
		var space memory.Space
		// Its neighbours differ, so the later mapping has exactly the same bounds.
		guarded := reserve(t, pages+2)
		check(t, unix.Mprotect(guarded, unix.PROT_NONE))
		mem := guarded[page:][:pages*page]
		mapAt(t, mem, -1, anonymous)
		span := register(t, &space, mem)
		if !reaches(t, &space, span, 0) {
			t.Fatal("the region does not reach its own memory")
		}
		mapAt(t, mem, -1, anonymous|unix.MAP_POPULATE)
		if reaches(t, &space, span, 0) || reaches(t, &space, span, len(mem)-8) {
			t.Errorf("the region reaches a later mapping of %d pages", pages)
		}
	}
}

func TestScatteredRangesHaveALimit(t *testing.T) {
	const limit, stride = 24576, 32
	var space memory.Space
	defer space.Close()
	mem := reserve(t, (limit+1)*stride)
	for i := range limit + 1 {
		if _, err := space.Register(mem[i*stride*page:][:8]); errors.Is(err, unix.ENOMEM) != (i == limit) {
			t.Fatalf("range %d: %v", i, err)
		}
	}
}

func mappings(t *testing.T) int {
	table, err := os.ReadFile("/proc/self/maps")
	check(t, err)
	return bytes.Count(table, []byte("\n"))
}

func TestRegionsLeaveRoomForMappings(t *testing.T) {
	regions := 1 << 16
	if os.Getenv(refuseVariable) != "" {
		regions = 1 << 10 // each of them reads the table of mappings
	}
	var space memory.Space
	mem, before := reserve(t, 2*regions), mappings(t)
	t.Run("scattered", func(t *testing.T) {
		var last memory.Span
		for i := range regions {
			last = register(t, &space, mem[2*i*page:][:8])
		}
		if n := mappings(t) - before; n > regions/3 {
			t.Errorf("%d regions have made %d mappings", regions, n)
		}
		if !reaches(t, &space, last, 0) {
			t.Error("the last region does not reach its own memory")
		}
		mapAt(t, mem[2*(regions-1)*page:], -1, anonymous)
		if reaches(t, &space, last, 0) {
			t.Error("the last region reaches the later mapping")
		}
	})
	if n := mappings(t) - before; n > 100 { // the runtime has a few more too
		t.Errorf("%d mappings are left", n)
	}
}

// Threads that free and allocate are given each other's addresses.
func TestRegionsOfManyThreads(t *testing.T) {
	var threads sync.WaitGroup
	for range 4 {
		threads.Go(func() {
			var space memory.Space
			for range 100 {
				mem, _ := unix.Mmap(-1, 0, 64*page, readWrite, anonymous)
				region, err := space.Register(mem)
				if err != nil || !reaches(t, &space, region.Span(), 0) {
					t.Errorf("a new region does not reach its memory (%v)", err)
					return
				}
				_ = unix.Munmap(mem)
				if reaches(t, &space, region.Span(), 0) {
					t.Error("a region reaches memory that was freed")
				}
				region.Close()
			}
		})
	}
	threads.Wait()
}

func TestFreeingUnderAStreamOfWrites(t *testing.T) {
	var space memory.Space
	payload := bytes.Repeat([]byte{1}, page)
	for range 200 {
		mem, err := unix.Mmap(-1, 0, 256*page, readWrite, anonymous)
		check(t, err)
		region, err := space.Register(mem)
		check(t, err)
		var written atomic.Int64
		var peer sync.WaitGroup
		peer.Go(func() {
			for region.Span().Write(uint64(written.Add(1)%256)*uint64(page), payload, true) {
				runtime.Gosched()
			}
		})
		for written.Load() < 8 {
			runtime.Gosched()
		}
		check(t, unix.Munmap(mem))
		later, err := unix.Mmap(-1, 0, 256*page, readWrite, anonymous)
		check(t, err)
		peer.Wait()
		if bytes.IndexByte(later, 1) >= 0 {
			t.Fatal("a write has reached the later mapping")
		}
		check(t, unix.Munmap(later))
		region.Close()
	}
}

func TestRegionAccessDoesNotAllocate(t *testing.T) {
	var space memory.Space
	span, data := register(t, &space, reserve(t, 1)), make([]byte, 64)
	if n := testing.AllocsPerRun(100, func() {
		space.Recheck()
		if !span.Write(0, data, true) || !span.Read(data, 0) {
			t.Fatal("an access has failed")
		}
	}); n != 0 {
		t.Errorf("%v allocations", n)
	}
}

func BenchmarkRegion(b *testing.B) {
	var space memory.Space
	mem, _ := unix.Mmap(-1, 0, page, readWrite, anonymous|unix.MAP_POPULATE)
	b.Run("register", func(b *testing.B) {
		for b.Loop() {
			region, _ := space.Register(mem)
			region.Close()
		}
	})
	region, _ := space.Register(mem)
	data := make([]byte, 64)
	b.Run("write", func(b *testing.B) {
		for b.Loop() {
			region.Span().Write(0, data, true)
		}
	})
	b.Run("recheck and write", func(b *testing.B) {
		for b.Loop() {
			space.Recheck()
			region.Span().Write(0, data, true)
		}
	})
}
