// Package capture records a device's RoCE frames, in both directions, as pcapng.
package capture

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"
	"unsafe"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Options say what to record. The zero value is everything.
type Options struct {
	// QPs keeps only the frames that these local QPs send and receive.
	QPs []wire.QPN
	// Count ends the capture after that many frames.
	Count uint64
	// SnapLength is how many bytes of each frame to keep.
	SnapLength uint32
}

// Totals say how a capture went.
type Totals struct {
	Written, Filtered uint64
	// Missed frames found the ring full, and never met the filter.
	Missed uint64
}

// A Capture is under way from Start to Close. It is not safe for concurrent use.
type Capture struct {
	// Interface is the device's name.
	Interface string

	options Options
	session *client.Session
	filter  *filter
	source  source
	// began and beganMono are one instant, by the wall's clock and by XDP's.
	began     time.Time
	beganMono mono.Time
}

// Start makes a device of the calling thread's network namespace keep its frames.
func Start(iface string, options Options) (*Capture, error) {
	session, err := client.Dial(iface, protocol.AdminSession)
	if err != nil {
		return nil, err
	}
	c := &Capture{Interface: session.Interface, options: options, session: session, began: time.Now(), beganMono: mono.Now()}
	if c.filter, err = newFilter(session, options.QPs); err == nil {
		err = c.openRing()
	}
	if err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Capture) openRing() error {
	_, files, err := protocol.StartCapture.CallForFiles(context.Background(), c.session.Conn, ipc.None{})
	if err != nil {
		return c.session.Explain(err)
	}
	if len(files) != 1 {
		ipc.CloseFiles(files)
		return fmt.Errorf("the agent sent %d rings to capture from", len(files))
	}
	if c.source, err = openSource(files[0]); err != nil {
		return fmt.Errorf("open the capture's ring: %w", err)
	}
	return nil
}

// Close ends the capture.
func (c *Capture) Close() error {
	c.session.Close()
	if c.source == nil {
		return nil
	}
	return c.source.Close()
}

// Record writes frames to w until ctx ends, the count is reached or the device
// goes. The file is complete even in that last case, which is an error.
func (c *Capture) Record(ctx context.Context, w io.Writer) (Totals, error) {
	file, err := pcapgo.NewNgWriterInterface(w,
		pcapgo.NgInterface{Name: c.Interface, LinkType: layers.LinkTypeEthernet, SnapLength: c.options.SnapLength, TimestampResolution: 9},
		pcapgo.NgWriterOptions{SectionInfo: pcapgo.NgSectionInfo{Application: "xroce capture"}})
	if err != nil {
		return Totals{}, err
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var missed uint64
	stopped := make(chan error)
	go func() {
		select {
		case <-ctx.Done():
		case <-c.session.Done():
		}
		var err error
		missed, err = client.Call(c.session, protocol.StopCapture, ipc.None{})
		stopped <- errors.Join(err, c.source.finish()) // the reader then empties the ring
	}()

	totals, err := c.copyFrames(file)
	cancel()
	stopErr := <-stopped
	totals.Missed = missed
	statistics := pcapgo.NgInterfaceStatistics{
		StartTime: c.began, EndTime: time.Now(), LastUpdate: time.Now(),
		PacketsReceived: totals.Written + totals.Filtered + missed, PacketsDropped: missed,
	}
	if stopErr != nil {
		statistics.PacketsDropped = pcapgo.NgNoValue64
	}
	if err == nil {
		err = errors.Join(file.WriteInterfaceStats(0, statistics), file.Flush())
	}
	if errors.Is(stopErr, client.ErrNoAgent) {
		stopErr = fmt.Errorf("the agent of %s has stopped, so how many frames were missed is unknown", c.Interface)
	}
	return totals, errors.Join(err, stopErr)
}

func (c *Capture) copyFrames(file *pcapgo.NgWriter) (totals Totals, err error) {
	for c.options.Count == 0 || totals.Written < c.options.Count {
		if c.source.idle() { // whoever reads a pipe sees each frame at once
			if err := file.Flush(); err != nil {
				return totals, err
			}
		}
		entry, err := c.source.next()
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return totals, fmt.Errorf("read the capture's ring: %w", err)
		}
		header := (*maps.Captured)(unsafe.Pointer(&entry[0]))
		frame := entry[unsafe.Sizeof(*header):]
		if !c.filter.keeps(frame, header.Outgoing != 0) {
			totals.Filtered++
			continue
		}
		if err := c.write(file, header, frame); err != nil {
			return totals, err
		}
		totals.Written++
	}
	return totals, nil
}

func (c *Capture) write(file *pcapgo.NgWriter, header *maps.Captured, frame []byte) error {
	info := gopacket.CaptureInfo{Timestamp: c.began.Add(mono.Time(header.At).Sub(c.beganMono)), Length: len(frame)}
	if snap := int(c.options.SnapLength); snap != 0 {
		frame = frame[:min(snap, len(frame))]
	}
	info.CaptureLength = len(frame)
	flags := pcapgo.NgEpbFlags{Direction: pcapgo.NgEpbFlagDirectionInbound}
	if header.Outgoing != 0 {
		flags.Direction = pcapgo.NgEpbFlagDirectionOutbound
	}
	return file.WritePacketWithOptions(info, frame, pcapgo.NgPacketOptions{Flags: &flags})
}
