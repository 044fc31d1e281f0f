// Package wire is the format of iWARP: MPA (RFC 5044 and 6581), DDP (RFC 5041) and
// RDMAP (RFC 5040 and 7306). It does no I/O, and framing and parsing never allocate.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"strings"
)

const (
	requestKey = "MPA ID Req Frame"
	replyKey   = "MPA ID Rep Frame"

	// StartupHeaderLen is the length of a request or reply with no private data.
	StartupHeaderLen = 20
	// MaxPrivate bounds what follows that header, the depths of revision 2 included.
	MaxPrivate = 512
	// DepthsLen is the length of those depths.
	DepthsLen = 4
	// AnyDepth is an IRD or ORD that is not negotiated.
	AnyDepth = 0x3fff

	flagMarkers  = 0x80
	flagCRC      = 0x40
	flagReject   = 0x20
	flagEnhanced = 0x10

	flagPeerToPeer = 0x8000 << 16
)

// RTR is a set of the empty messages with which the initiator of a peer-to-peer
// connection may say that it is ready to receive (RFC 6581 section 9.2).
type RTR uint32

// The kinds, at their places among the depths.
const (
	RTRSend  RTR = 0x4000 << 16
	RTRWrite RTR = 0x8000
	RTRRead  RTR = 0x4000
)

func (r RTR) String() string {
	var names []string
	for i, kind := range []RTR{RTRSend, RTRWrite, RTRRead} {
		if r&kind != 0 {
			names = append(names, []string{"SEND", "WRITE", "READ"}[i])
		}
	}
	return strings.Join(names, "|")
}

// Startup is an MPA request or reply.
type Startup struct {
	Reply    bool
	Revision uint8
	// Markers asks the other end to send them. CRC asks for it in both directions.
	Markers, CRC bool
	Reject       bool
	// Enhanced says that the next four fields are there, which needs revision 2.
	Enhanced   bool
	PeerToPeer bool
	RTR        RTR
	// IRD and ORD are how many READs and atomics the sender serves and issues at once.
	IRD, ORD int
	Private  []byte
}

func bit[T uint8 | uint32](set bool, mask T) T {
	if set {
		return mask
	}
	return 0
}

// Append encodes the frame.
func (s *Startup) Append(b []byte) []byte {
	key, length := requestKey, len(s.Private)
	if s.Reply {
		key = replyKey
	}
	if s.Enhanced {
		length += DepthsLen
	}
	flags := bit[uint8](s.Markers, flagMarkers) | bit[uint8](s.CRC, flagCRC) |
		bit[uint8](s.Reject, flagReject) | bit[uint8](s.Enhanced, flagEnhanced)
	b = append(append(b, key...), flags, s.Revision)
	b = binary.BigEndian.AppendUint16(b, uint16(length))
	if s.Enhanced {
		b = binary.BigEndian.AppendUint32(b, bit[uint32](s.PeerToPeer, flagPeerToPeer)|uint32(s.RTR)|uint32(s.IRD)<<16|uint32(s.ORD))
	}
	return append(b, s.Private...)
}

// ErrNotMPA matches the errors for a stream that starts with anything but a valid frame.
var ErrNotMPA = errors.New("not an MPA request or reply")

// ReadStartup reads a request or a reply, and not one byte more.
func ReadStartup(r io.Reader) (s Startup, err error) {
	var header [StartupHeaderLen]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return s, err
	}
	key, flags := string(header[:len(requestKey)]), header[16]
	s = Startup{Reply: key == replyKey, Revision: header[17], Markers: flags&flagMarkers != 0, CRC: flags&flagCRC != 0}
	s.Reject = s.Reply && flags&flagReject != 0
	s.Enhanced = s.Revision >= 2 && flags&flagEnhanced != 0
	length := int(binary.BigEndian.Uint16(header[18:]))
	switch {
	case !s.Reply && key != requestKey:
		return s, fmt.Errorf("%w: it starts with %q", ErrNotMPA, key)
	case length > MaxPrivate || s.Enhanced && length < DepthsLen:
		return s, fmt.Errorf("%w: it has %d bytes of private data", ErrNotMPA, length)
	}
	s.Private = make([]byte, length)
	if _, err := io.ReadFull(r, s.Private); errors.Is(err, io.EOF) {
		return s, io.ErrUnexpectedEOF
	} else if err != nil {
		return s, err
	}
	if s.Enhanced {
		depths := binary.BigEndian.Uint32(s.Private)
		s.PeerToPeer = depths&flagPeerToPeer != 0
		s.RTR = RTR(depths) & (RTRSend | RTRWrite | RTRRead)
		s.IRD, s.ORD = int(depths>>16&AnyDepth), int(depths&AnyDepth)
		s.Private = s.Private[DepthsLen:]
	}
	return s, nil
}
