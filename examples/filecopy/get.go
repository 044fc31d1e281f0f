package main

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/schollz/progressbar/v3"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// The client keeps depth READs of chunk bytes outstanding.
const chunk, depth = 256 << 10, 8

func get(ctx context.Context, host *cm.Host, address, path string) error {
	device, err := host.DeviceFor(ctx, address)
	if err != nil {
		return err
	}
	e, err := newEnd(device) // closed with the host
	if err != nil {
		return err
	}
	conn, err := host.Dial(ctx, address, e.qp, cm.Options{})
	if err != nil {
		return err
	}
	defer conn.Close()
	var offered offer
	if _, err := binary.Decode(conn.Peer().PrivateData, binary.BigEndian, &offered); err != nil {
		return err
	}

	// The copy takes its name only once it is known to be right.
	file, err := os.CreateTemp(filepath.Dir(path), ".filecopy")
	if err != nil {
		return err
	}
	defer os.Remove(file.Name())
	sum, bar := sha256.New(), progressbar.DefaultBytes(int64(offered.Region.Len), "reading")
	if err := errors.Join(e.pull(ctx, offered.Region, io.MultiWriter(file, sum, bar)), file.Close()); err != nil {
		return err
	}
	if !bytes.Equal(sum.Sum(nil), offered.Sum[:]) {
		return errors.New("the checksum is wrong; the file has changed since the server started")
	}
	if err := os.Rename(file.Name(), path); err != nil {
		return err
	}
	fmt.Printf("%x  %s\n", offered.Sum, path)
	return nil
}

// pull READs a region through a ring of buffers. READs complete in the order posted.
func (e end) pull(ctx context.Context, from verbs.Region, to io.Writer) error {
	ring, err := e.pd.Alloc(depth*chunk, verbs.LocalWrite)
	if err != nil {
		return err
	}
	size := int(from.Len)
	place := func(offset int) (at, length int) { return offset % (depth * chunk), min(chunk, size-offset) }
	for asked, written := 0, 0; written < size; written += chunk {
		for ; asked < size && asked-written < depth*chunk; asked += chunk {
			if _, err := e.qp.PostSend(verbs.SendWR{Op: verbs.Read, Local: ring.Slice(place(asked)), Remote: from.At(asked)}); err != nil {
				return err
			}
		}
		var done [1]verbs.Completion
		if _, err := e.cq.Wait(ctx, done[:]); err != nil {
			return err
		}
		if err := done[0].Err(); err != nil {
			return fmt.Errorf("read at byte %d: %w", written, err)
		}
		at, length := place(written)
		if _, err := to.Write(ring.Bytes()[at : at+length]); err != nil {
			return err
		}
	}
	return nil
}
