package mad

import "encoding/binary"

// Vendor stands for xroce where the standard has an OUI. It is a locally administered one.
const Vendor = 0x727863

const (
	// greetingClass is the first of the vendors' classes that have an OUI (IBA 16.5.1).
	greetingClass     = 0x30
	greetingAttribute = 0x0010
	methodGet         = 0x01
	methodGetResponse = 0x81
	// ouiWord follows the RMPP header, which is all zeros.
	ouiWord = headerLen + 12
)

// A Greeting asks whether a device is xroce, or answers that. It is a Get of a vendor's
// class, which any other device drops, or refuses by the status of its response.
type Greeting struct {
	Transaction uint64
	Answers     bool
	// Refuses is for an answer.
	Refuses bool
}

// Encode returns a greeting that does not refuse, as it is sent.
func (g Greeting) Encode() (b [Size]byte) {
	copy(b[:], []byte{1, greetingClass, 1, methodGet})
	if g.Answers {
		b[3] = methodGetResponse
	}
	binary.BigEndian.PutUint64(b[8:], g.Transaction)
	binary.BigEndian.PutUint16(b[16:], greetingAttribute)
	binary.BigEndian.PutUint32(b[ouiWord:], Vendor)
	if g.Answers {
		binary.BigEndian.PutUint32(b[ouiWord+4:], Vendor) // which no device that echoes the Get would
	}
	return b
}

// ParseGreeting reports false for any other message.
func ParseGreeting(b []byte) (g Greeting, ok bool) {
	if len(b) != Size || b[1] != greetingClass {
		return g, false
	}
	g = Greeting{Transaction: binary.BigEndian.Uint64(b[8:]), Answers: b[3] == methodGetResponse}
	exact := g.Encode() == [Size]byte(b)
	g.Refuses = g.Answers && !exact
	return g, exact || g.Answers
}
