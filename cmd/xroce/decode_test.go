package main

import (
	"bufio"
	"bytes"
	"io"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/cmd/xroce/decode"
	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
)

// flowCounter takes JSON, and notes the most memory that is in use whenever much of it has come.
type flowCounter struct{ flows, lines, heap int }

func (c *flowCounter) Write(b []byte) (int, error) {
	c.lines += bytes.Count(b, []byte("\n"))
	if c.lines > c.flows+decode.MaxFlows/2 {
		c.flows, c.heap = c.lines, max(c.heap, xrocetest.LiveHeap())
	}
	return len(b), nil
}

func TestDecodeKeepsItsMemoryBounded(t *testing.T) {
	const flows = 5 * decode.MaxFlows
	from, to := io.Pipe()
	go func() {
		trace := rawport.NewTrace(to)
		envelope := wire.Envelope{Source: netip.MustParseAddr("192.0.2.1"), Dest: netip.MustParseAddr("192.0.2.2")}
		for i := range flows {
			// One flow stays busy, and so must be listed once.
			for _, qpn := range []wire.QPN{wire.QPN(i + 3), 2}[:1+min(1, i%1000/999)] {
				trace.Add(rawport.Frame(envelope, rawport.Encode(&wire.Header{DestQPN: qpn}, nil), rawport.Marks{}), time.Unix(1, 0))
			}
		}
		_ = to.CloseWithError(trace.Flush()) // never fails
	}()
	var counter flowCounter
	var notes strings.Builder
	before, out := xrocetest.LiveHeap(), bufio.NewWriter(&counter)
	check(t, explainCapture(from, out, &notes, true, true))
	check(t, out.Flush())
	if grown := counter.heap - before; counter.lines != flows+1 || grown > 50<<20 {
		t.Errorf("%d of %d flows were listed, with %d MiB", counter.lines, flows+1, grown>>20)
	}
	wantMatches(t, notes.String(), `idle ones were set aside`)
}
