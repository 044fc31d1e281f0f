// Package handshake speaks the out-of-band protocol of perftest 4.5, and the
// additions that two xroce ends make to it.
package handshake

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"strconv"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// Newer releases exchange a build-dependent struct with a peer that claims
	// to be as new, so this stays at perftest 4.5's number. Stock tools stop
	// reading at the first NUL; what follows marks xroce and its protocol.
	version     = "6.06\x00" + mark + "1\x00\x00\x00\x00"
	mark        = "xroce/"
	versionSize = len(version)
	// oldestVersion is the one that stock perftest also insists on.
	oldestVersion = 5.70

	greetingLimit = 10 * time.Second
	cacheLine     = 64
	maxPage       = 1 << 20
)

func isXroce(theirs []byte) bool { return bytes.Contains(theirs, []byte("\x00"+mark)) }

// Greet exchanges versions over a stream, which the Peer then owns. On a
// stream of messages, each Write must be one message.
func Greet(ctx context.Context, stream io.ReadWriteCloser, format Format, client bool) (*Peer, error) {
	p := newPeer(stream, format, client)
	ctx, cancel := context.WithTimeoutCause(ctx, greetingLimit,
		errors.New("the peer connected but does not speak perftest's protocol: check the port (-p)"))
	defer cancel()
	theirs, err := p.exchange(ctx, []byte(version))
	if err == nil {
		err = checkVersion(theirs)
	}
	if err != nil {
		_ = p.Close() // err says more
		return nil, err
	}
	p.xroce = isXroce(theirs)
	return p, nil
}

func checkVersion(theirs []byte) error {
	text, _, _ := bytes.Cut(theirs, []byte{0})
	number, err := strconv.ParseFloat(string(text), 64)
	switch {
	case err != nil:
		return fmt.Errorf("the peer is not perftest or xroce perf, it said %q: check the port (-p)", text)
	case number < oldestVersion:
		return fmt.Errorf("the peer is perftest version %.2f: upgrade it to %.2f or later", number, oldestVersion)
	case isXroce(theirs) && string(theirs) != version:
		return errors.New("the peer is another release of xroce perf: run the same one on both ends")
	}
	return nil
}

// Terms are what the ends settle before they create QPs.
type Terms struct {
	// Page is the least that an end exposes to each QP, because a stock peer
	// spreads small messages over that much.
	Page int
	MTU  wire.MTU
}

// Negotiate returns the larger of the two page sizes and the smaller path MTU.
func (p *Peer) Negotiate(ctx context.Context, mtu wire.MTU) (Terms, error) {
	terms := Terms{Page: os.Getpagesize(), MTU: mtu}
	for _, mine := range []int{terms.Page, cacheLine} {
		answer, err := p.exchange(ctx, binary.BigEndian.AppendUint32(nil, uint32(mine)))
		if err != nil {
			return Terms{}, err
		}
		theirs := binary.BigEndian.Uint32(answer)
		if theirs > maxPage {
			return Terms{}, fmt.Errorf("the peer claims a page or cache line of %d bytes: check that it is perftest", theirs)
		}
		terms.Page = max(terms.Page, int(theirs))
	}
	answer, err := p.exchange(ctx, []byte{'0' + mtu.Code(), 0})
	if err != nil {
		return Terms{}, err
	}
	theirs, err := wire.MTUFromCode(answer[0] - '0')
	if err != nil {
		return Terms{}, fmt.Errorf("the peer's %w: check that it is perftest", err)
	}
	terms.MTU = min(mtu, theirs)
	return terms, nil
}

// Keys exchanges one Key for each QP. Repeating it serves as a barrier.
func (p *Peer) Keys(ctx context.Context, mine ...Key) ([]Key, error) {
	theirs := make([]Key, len(mine))
	for i, key := range mine {
		answer, err := p.exchange(ctx, p.format.encode(key))
		if err != nil {
			return nil, err
		}
		if theirs[i], err = p.format.decode(answer); err != nil {
			return nil, err
		}
	}
	return theirs, nil
}

// Report is one end's row of a bandwidth test. Peak and Average are in the
// unit that the end prints.
type Report struct {
	Size, Iterations    uint64
	Peak, Average, Mpps float64
}

// Reports exchanges rows. A stock end that measured nothing sends garbage.
func (p *Peer) Reports(ctx context.Context, mine Report) (Report, error) {
	fields := [...]uint64{
		mine.Size, mine.Iterations,
		math.Float64bits(mine.Peak), math.Float64bits(mine.Average), math.Float64bits(mine.Mpps),
	}
	for i, field := range fields {
		answer, err := p.exchange(ctx, binary.BigEndian.AppendUint64(nil, field))
		if err != nil {
			return Report{}, err
		}
		fields[i] = binary.BigEndian.Uint64(answer)
	}
	return Report{
		Size: fields[0], Iterations: fields[1],
		Peak: math.Float64frombits(fields[2]), Average: math.Float64frombits(fields[3]), Mpps: math.Float64frombits(fields[4]),
	}, nil
}

// Finish is the last exchange.
func (p *Peer) Finish(ctx context.Context, mine Key) error {
	if _, err := p.Keys(ctx, mine); err != nil {
		return err
	}
	if !p.xroce && p.format == Text {
		_, _ = p.stream.Write([]byte("done\x00")) // nobody reads it, and the peer may have closed
	}
	return nil
}
