package decode

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"
)

// A frame is one record of a capture file.
type frame struct {
	number int
	at     time.Time
	link   layers.LinkType
	// iface is its interface's number in a pcapng file.
	iface int
	data  []byte
	// cut is how many bytes a snap length took from its end.
	cut int
}

// A file reads pcap or pcapng, plain or gzipped, and knows where it is.
type file struct {
	counter  counter
	buffered *bufio.Reader
	gzipped  bool
	records  gopacket.ZeroCopyPacketDataSource
	// link is that of a pcap file. In pcapng each interface has its own.
	link   layers.LinkType
	frames int
	// dropped is what the capturing program says that it missed, by interface.
	dropped map[int]uint64
}

type counter struct {
	io.Reader
	n int64
}

func (c *counter) Read(b []byte) (int, error) {
	n, err := c.Reader.Read(b)
	c.n += int64(n)
	return n, err
}

var (
	gzipMagic   = []byte{0x1f, 0x8b}
	pcapngMagic = []byte{0x0a, 0x0d, 0x0d, 0x0a}
)

func openFile(r io.Reader) (*file, error) {
	f := &file{dropped: map[int]uint64{}}
	outer := bufio.NewReaderSize(r, 1<<16)
	f.counter.Reader = outer
	// A failure to peek comes back when the header is read.
	if start, _ := outer.Peek(len(gzipMagic)); bytes.Equal(start, gzipMagic) {
		plain, err := gzip.NewReader(outer)
		if err != nil {
			return nil, f.explain("the gzip header", 0, err)
		}
		f.counter.Reader, f.gzipped = plain, true
	}
	// pcapgo adopts this reader for its own, so what it has consumed can be told.
	f.buffered = bufio.NewReader(&f.counter)
	start, err := f.buffered.Peek(len(pcapngMagic))
	switch {
	case len(start) == 0 && errors.Is(err, io.EOF):
		return nil, errors.New("the file is empty")
	case err != nil:
	case bytes.Equal(start, pcapngMagic):
		f.records, err = pcapgo.NewNgReader(f.buffered, pcapgo.NgReaderOptions{WantMixedLinkType: true, StatisticsCallback: f.noteDrops})
	default:
		magic := fmt.Sprintf("% x", start)
		classic, err := pcapgo.NewReader(f.buffered)
		if err != nil {
			return nil, fmt.Errorf("byte 0: not a whole pcap or pcapng header (it starts with %s); convert other formats with `editcap -F pcapng`", magic)
		}
		f.records, f.link = classic, classic.LinkType()
	}
	if err != nil {
		return nil, f.explain("the header", 0, err)
	}
	return f, nil
}

func (f *file) noteDrops(iface int, statistics pcapgo.NgInterfaceStatistics) {
	if statistics.PacketsDropped != pcapgo.NgNoValue64 {
		f.dropped[iface] = statistics.PacketsDropped
	}
}

// next returns a frame whose data lasts until the next call, or io.EOF.
func (f *file) next() (frame, error) {
	offset := f.counter.n - int64(f.buffered.Buffered())
	data, info, err := f.records.ZeroCopyReadPacketData()
	// A pcap record that ends with its header also reads as a plain EOF.
	if errors.Is(err, io.EOF) && info.CaptureLength == 0 {
		return frame{}, io.EOF
	}
	if err != nil {
		return frame{}, f.explain(fmt.Sprint("frame ", f.frames+1), offset, err)
	}
	f.frames++
	link := f.link
	if len(info.AncillaryData) > 0 {
		link, _ = info.AncillaryData[0].(layers.LinkType)
	}
	return frame{f.frames, info.Timestamp, link, info.InterfaceIndex, data, max(0, info.Length-len(data))}, nil
}

func (f *file) explain(part string, offset int64, err error) error {
	place := fmt.Sprintf("%s, from byte %d", part, offset)
	if f.gzipped {
		place += " once unpacked"
	}
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		return fmt.Errorf("%s: the file ends inside it; it was cut short, is still being written, or has a wrong length there", place)
	}
	return fmt.Errorf("%s: %w", place, err)
}
