package handshake

import (
	"context"
	"encoding/binary"
	"fmt"
	"strings"
	"unicode"
)

// Only two xroce ends use what this file has.

// Setting is an option that both ends must share.
type Setting struct{ Flag, Value string }

// valueSize is the room for a Setting's value on the wire.
const valueSize = 24

// MismatchError is a Setting that the ends disagree on.
type MismatchError struct{ Flag, Mine, Theirs string }

func (m MismatchError) Error() string {
	return fmt.Sprintf("%s is %s here and %s on the peer: give both ends the same", m.Flag, m.Mine, m.Theirs)
}

// Agree returns a MismatchError for the first setting that the peer has otherwise.
func (p *Peer) Agree(ctx context.Context, settings []Setting) error {
	var mine []byte
	for _, s := range settings {
		mine = fmt.Appendf(mine, "%-*.*s", valueSize, valueSize, s.Value)
	}
	theirs, err := p.exchange(ctx, mine)
	if err != nil {
		return err
	}
	for i, s := range settings {
		value := strings.TrimSpace(string(theirs[i*valueSize:][:valueSize]))
		if value == s.Value {
			continue
		}
		if strings.ContainsFunc(value, func(r rune) bool { return r > unicode.MaxASCII || !unicode.IsPrint(r) }) {
			value = fmt.Sprintf("%q", value)
		}
		return MismatchError{Flag: s.Flag, Mine: s.Value, Theirs: value}
	}
	return nil
}

// Tell sends a number without waiting for one, whichever end this is.
func (p *Peer) Tell(n uint64) error { return p.write(binary.BigEndian.AppendUint64(nil, n)) }

// Hear returns what the peer gave to Tell.
func (p *Peer) Hear(ctx context.Context) (uint64, error) {
	message, err := p.read(ctx, 8)
	if err != nil {
		return 0, err
	}
	return binary.BigEndian.Uint64(message), nil
}

// Swap is Tell and then Hear.
func (p *Peer) Swap(ctx context.Context, n uint64) (uint64, error) {
	if err := p.Tell(n); err != nil {
		return 0, err
	}
	return p.Hear(ctx)
}
