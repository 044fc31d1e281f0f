package maps

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/mono"
)

// Files are the descriptors of one context's maps. Memory is segment 0.
type Files struct {
	Context, QPs, Keys, RecvQueues, Memory, Inbox, Doorbell *os.File
	// Pauses is the device's, and read-only.
	Pauses *os.File
}

// FileCount is the length of Files.List.
const FileCount = 8

// List returns the files in the order that FilesFrom expects.
func (f Files) List() []*os.File {
	return []*os.File{f.Context, f.QPs, f.Keys, f.RecvQueues, f.Memory, f.Inbox, f.Doorbell, f.Pauses}
}

// FilesFrom is the inverse of List.
func FilesFrom(list []*os.File) (Files, error) {
	if len(list) != FileCount {
		return Files{}, fmt.Errorf("a context has %d maps, not %d", FileCount, len(list))
	}
	return Files{list[0], list[1], list[2], list[3], list[4], list[5], list[6], list[7]}, nil
}

// Close closes every file.
func (f Files) Close() error {
	var errs []error
	for _, file := range f.List() {
		errs = append(errs, file.Close())
	}
	return errors.Join(errs...)
}

// State is a context's maps, mapped into this process. Nothing that it points
// to may be touched after Close.
type State struct {
	Slot    Slot
	Context *Context
	// Received is what a responder in the context's own process has counted.
	Received   *ResponderCounters
	QPs        []QP
	Keys       []Key
	RecvQueues []RecvQueue
	Inbox      Inbox
	Doorbell   Doorbell
	Pauses     *Pauses

	files        Files
	firstSegment []byte
	mappings     [][]byte
	cpus         int
}

// contextFile is what Files.Context maps. The kernel's array ends after the Context,
// but is mapped in whole pages.
type contextFile struct {
	context  Context
	received ResponderCounters
}

// Received returns the State.Received of a Context that starts a mapping of its map.
func (c *Context) Received() *ResponderCounters { return &(*contextFile)(unsafe.Pointer(c)).received }

// ContextFileSize is the least size of a file that stands in for a context's own map.
const ContextFileSize = int(unsafe.Sizeof(contextFile{}))

// ReadCounters returns both sets of counters in a context's own map.
func ReadCounters(fd int) (Counters, ResponderCounters, error) {
	memory, err := unix.Mmap(fd, 0, ContextFileSize, unix.PROT_READ, unix.MAP_SHARED)
	if err != nil {
		return Counters{}, ResponderCounters{}, os.NewSyscallError("mmap", err)
	}
	file := (*contextFile)(unsafe.Pointer(&memory[0]))
	library, received := file.context.Counters, file.received
	return library, received, unix.Munmap(memory)
}

const smallestPage = 4096

var _ [unsafe.Sizeof(Context{}) / smallestPage]struct{} = [ContextFileSize / smallestPage]struct{}{}

// possibleCPUs returns a bound on the CPUs' numbers, with no need of /sys: the kernel
// refuses a mask that is too short for them.
var possibleCPUs = sync.OnceValue(func() int {
	var mask [MaxCPUs / 8]byte
	for size := 8; size < len(mask); size += 8 {
		if _, _, errno := unix.RawSyscall(unix.SYS_SCHED_GETAFFINITY, 0, uintptr(size), uintptr(unsafe.Pointer(&mask))); errno == 0 {
			return 8 * size
		}
	}
	return MaxCPUs
})

// Open maps a context's files, which it owns from then on, even if it fails.
func Open(slot Slot, files Files) (*State, error) {
	var err error
	s := &State{Slot: slot, files: files, cpus: possibleCPUs()}
	mmap := func(file *os.File, offset, size, protection int) (b []byte) {
		if err == nil {
			b, err = unix.Mmap(int(file.Fd()), int64(offset), size, protection, unix.MAP_SHARED)
		}
		if err == nil {
			s.mappings = append(s.mappings, b)
		}
		return b
	}
	shared := func(file *os.File, size int) []byte { return mmap(file, 0, size, readWrite) }

	page := os.Getpagesize()
	contexts := records[contextFile](shared, files.Context, 1)
	s.QPs = records[QP](shared, files.QPs, MaxQPs)
	s.Keys = records[Key](shared, files.Keys, MaxKeys)
	s.RecvQueues = records[RecvQueue](shared, files.RecvQueues, MaxQPs+MaxSRQs)
	s.firstSegment = shared(files.Memory, FirstSegmentSize)
	inboxes := records[bpf.XDPInbox](shared, files.Inbox, 1)
	consumer := shared(files.Doorbell, page)
	producer := mmap(files.Doorbell, page, page, unix.PROT_READ)
	pauses := mmap(files.Pauses, 0, page, unix.PROT_READ)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("map the state shared with XDP: %w", err), s.Close())
	}
	s.Context, s.Received = &contexts[0].context, &contexts[0].received
	s.Pauses = (*Pauses)(unsafe.Pointer(&pauses[0]))
	s.Inbox = Inbox{shared: &inboxes[0]}
	s.Doorbell = Doorbell{
		consumer: (*atomic.Uint64)(unsafe.Pointer(&consumer[0])),
		producer: (*atomic.Uint64)(unsafe.Pointer(&producer[0])),
		file:     files.Doorbell,
	}
	return s, nil
}

const readWrite = unix.PROT_READ | unix.PROT_WRITE

func records[T contextFile | QP | Key | RecvQueue | bpf.XDPInbox](mmap func(*os.File, int) []byte, file *os.File, n int) []T {
	var record T
	b := mmap(file, n*int(unsafe.Sizeof(record)))
	if b == nil {
		return nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&b[0])), n)
}

// MapSegment maps a further array of device memory. Release it with unix.Munmap.
func MapSegment(file *os.File, size int) ([]byte, error) {
	return unix.Mmap(int(file.Fd()), 0, size, readWrite, unix.MAP_SHARED)
}

// FirstSegment returns segment 0 of device memory, frame area included.
func (s *State) FirstSegment() []byte { return s.firstSegment }

// Quiesce waits until every request that XDP was handling has been handled.
// Later ones see all that was stored, atomically, before the call.
func (s *State) Quiesce() {
	for cpu := range s.cpus {
		phase := &s.Context.Phases[cpu].Count
		if was := atomic.LoadUint64(phase); was%2 == 1 {
			for atomic.LoadUint64(phase) == was {
				runtime.Gosched()
			}
		}
	}
}

// Captured reports whether the responder should be shown what the library sends.
func (s *State) Captured() bool { return atomic.LoadUint32(&s.Context.Capturing) != 0 }

// PausedUntil returns until when the link's other end has paused a priority.
func (s *State) PausedUntil(priority uint8) mono.Time {
	return mono.Time(atomic.LoadUint64(&s.Pauses.Until[priority]))
}

// Close unmaps the state and closes its files.
func (s *State) Close() error {
	errs := []error{s.files.Close()}
	for _, b := range s.mappings {
		errs = append(errs, unix.Munmap(b))
	}
	s.mappings = nil
	return errors.Join(errs...)
}
