package rig

import (
	"errors"
	"io"
	"os"
	"testing"

	"github.com/gopacket/gopacket/pcapgo"
)

// ReadCapture returns the frames in a pcap file.
func ReadCapture(tb testing.TB, path string) (frames [][]byte) {
	tb.Helper()
	file := Must(os.Open(path))
	defer file.Close()
	for reader := Must(pcapgo.NewReader(file)); ; {
		frame, _, err := reader.ReadPacketData()
		if errors.Is(err, io.EOF) {
			return frames
		} else if err != nil {
			tb.Fatalf("%s: %v", path, err)
		}
		frames = append(frames, frame)
	}
}
