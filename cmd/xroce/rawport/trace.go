package rawport

import (
	"bufio"
	"cmp"
	"io"
	"sync"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

// A Trace writes frames as pcap. It is safe for concurrent use, and nil writes nothing.
type Trace struct {
	mu     sync.Mutex
	buffer *bufio.Writer
	file   *pcapgo.Writer
	err    error
}

// NewTrace starts a file.
func NewTrace(w io.Writer) *Trace {
	t := &Trace{buffer: bufio.NewWriter(w)}
	t.file = pcapgo.NewWriterNanos(t.buffer)
	t.err = t.file.WriteFileHeader(1<<17, layers.LinkTypeEthernet)
	return t
}

// Add leaves any error to Flush.
func (t *Trace) Add(frame []byte, at time.Time) {
	if t == nil {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.err = cmp.Or(t.err, t.file.WritePacket(gopacket.CaptureInfo{Timestamp: at, Length: len(frame), CaptureLength: len(frame)}, frame))
}

// Flush writes out what has been added.
func (t *Trace) Flush() error {
	if t == nil {
		return nil
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	return cmp.Or(t.err, t.buffer.Flush())
}
