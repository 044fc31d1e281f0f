package xdp_test

import (
	"path/filepath"
	"testing"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
)

// With no QPs, a frame that passes every check on its own bytes is one for an unknown QP.
func TestSoftRoCEsFramesPassTheICRC(t *testing.T) {
	device := rig.Must(loader.Load())
	defer device.Close()
	var frames uint64
	for _, path := range rig.Must(filepath.Glob("../../internal/roce/wire/testdata/*.pcap")) {
		for _, frame := range rig.ReadCapture(t, path) {
			var p wire.Packet
			err := p.Parse(frame)
			if err == nil && p.Dest.IsMulticast() {
				err = device.SetGroup(p.Dest, []wire.QPN{p.SourceQPN})
			} else if err == nil {
				err = device.AddAddress(p.Dest, 0)
			}
			if err == nil {
				_, _, err = link.TestRun(rig.Must(device.Program(loader.Native)).FD(), frame, make([]byte, len(frame)))
			}
			if err != nil {
				t.Fatalf("%s: %v", path, err)
			}
			frames++
		}
	}
	const flushes = 1 // whose ICRC Soft-RoCE gets wrong
	if c := rig.Must(device.Counters()); c["drop_bad_icrc"] != flushes || c["drop_unknown_qp"] != frames-flushes {
		t.Errorf("of %d frames, %d failed the ICRC and %d passed", frames, c["drop_bad_icrc"], c["drop_unknown_qp"])
	}
}
