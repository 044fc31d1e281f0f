package peer

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// Options describe the QP, its buffer and its work.
type Options struct {
	Type         verbs.QPType
	QPN, PeerQPN wire.QPN
	// PSN is the first that this end sends, and PeerPSN the first that it expects.
	PSN, PeerPSN wire.PSN
	MTU          wire.MTU
	QKey         wire.QKey
	PKey         wire.PKey
	TrafficClass uint8
	// Timeout and RNRTimer are the standard's codes.
	Timeout, Retries, RNRRetries, RNRTimer uint8
	Congestion                             string

	// Buffer is what the peer reaches at Address with RKey. Requests take their data from its
	// start, and READs and atomics put their results there.
	Buffer  []byte
	Address uint64
	RKey    wire.Key
	Access  verbs.Access

	Receives, ReceiveSize int
	// Messages, if not nil, gets the payload of each SEND.
	Messages io.Writer
	// Expect ends the run once that many receives have completed, and Duration after that long.
	Expect   int
	Duration time.Duration
	// Verify compares each SEND and READ with what Buffer held at first.
	Verify bool

	// Request is posted Count times, with Length bytes, unless Count is 0.
	Request       verbs.SendWR
	Count, Length int

	Trace *rawport.Trace
}

func (o *Options) atomic() bool {
	return o.Request.Op == verbs.FetchAdd || o.Request.Op == verbs.CompareSwap
}

// Check says why the options cannot be run, if they cannot.
func (o *Options) Check() error {
	op := o.Request.Op
	sends, writes := op == verbs.Send || op == verbs.SendImm, op == verbs.Write || op == verbs.WriteImm
	switch {
	case len(o.Buffer) == 0:
		return errors.New("the buffer is empty; give a --size")
	case o.Address > math.MaxUint64-uint64(len(o.Buffer)):
		return fmt.Errorf("a buffer of %d bytes does not fit above address %#x", len(o.Buffer), o.Address)
	case o.Expect > 0 && o.Receives == 0:
		return errors.New("--expect needs --receives")
	case o.Receives*o.ReceiveSize > wire.MaxMessage:
		return errors.New("the receives take more than 2 GiB; give fewer --receives, or a smaller --receive-size")
	case o.Count == 0:
		return nil
	case o.Type == verbs.UD && !sends || o.Type == verbs.UC && !sends && !writes:
		return fmt.Errorf("a %s QP cannot do a %s; use RC", o.Type, op)
	case o.Length > len(o.Buffer):
		return fmt.Errorf("a request of %d bytes does not fit the buffer of %d; give a larger --size", o.Length, len(o.Buffer))
	case o.Type == verbs.UD && o.Length > int(o.MTU):
		return fmt.Errorf("a UD message is one packet; give a --length of at most %d", o.MTU)
	}
	return nil
}

// Patterns fill a buffer with what hardware can make and check with a counter.
var Patterns = map[string]func([]byte){
	"zero": func(b []byte) { clear(b) },
	"bytes": func(b []byte) {
		for i := range b {
			b[i] = byte(i)
		}
	},
	"words": func(b []byte) {
		for i := 0; i < len(b); i += 4 {
			var word [4]byte
			binary.BigEndian.PutUint32(word[:], uint32(i))
			copy(b[i:], word[:])
		}
	},
}
