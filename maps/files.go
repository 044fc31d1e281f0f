package maps

import (
	"errors"
	"os"
	"unsafe"

	"github.com/xroce/xroce/bpf"
)

// Captured precedes each captured frame. At is of CLOCK_MONOTONIC.
type Captured = bpf.XDPCaptured

// A FileSpec describes a plain file that stands in for one of a context's maps.
type FileSpec struct {
	Name string
	Size int
}

// FileSpecs returns what Open maps, in the order of Files.List.
func FileSpecs() []FileSpec {
	return []FileSpec{
		{"context", ContextFileSize},
		{"qps", MaxQPs * int(unsafe.Sizeof(QP{}))},
		{"keys", MaxKeys * int(unsafe.Sizeof(Key{}))},
		{"recvqs", (MaxQPs + MaxSRQs) * int(unsafe.Sizeof(RecvQueue{}))},
		{"mem0", FirstSegmentSize},
		{"inbox", int(unsafe.Sizeof(bpf.XDPInbox{}))},
		{"bell", 2 * os.Getpagesize()},
		{"pauses", os.Getpagesize()},
	}
}

// MakeFiles makes each of the FileSpecs.
func MakeFiles(create func(i int, spec FileSpec) (*os.File, error)) (Files, error) {
	var files []*os.File
	for i, spec := range FileSpecs() {
		file, err := create(i, spec)
		if err != nil {
			for _, made := range files {
				err = errors.Join(err, made.Close())
			}
			return Files{}, err
		}
		files = append(files, file)
	}
	return FilesFrom(files)
}
