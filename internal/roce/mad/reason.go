package mad

import "fmt"

// Reason is why a REJ was sent (IBA 12.6.7.2).
type Reason uint16

// The reasons that xroce sends or acts on.
const (
	NoResources        Reason = 3
	TimedOut           Reason = 4
	Unsupported        Reason = 5
	BadCommID          Reason = 6
	NoListener         Reason = 8
	BadTransport       Reason = 9
	Stale              Reason = 10
	BadGID             Reason = 12
	BadMTU             Reason = 26
	ByApplication      Reason = 28
	VendorOptionDenied Reason = 35
)

var reasons = map[Reason]string{
	1:                  "the peer has no QP to spare",
	NoResources:        "the peer is out of resources",
	TimedOut:           "the peer gave up waiting",
	Unsupported:        "the peer does not support the request",
	BadCommID:          "the peer does not know the connection",
	NoListener:         "nothing listens on that port",
	BadTransport:       "the peer does not serve that type of QP",
	Stale:              "the peer still has a connection to that QP",
	BadGID:             "the peer does not have that address",
	BadMTU:             "the path MTU is too large for the peer",
	27:                 "the peer serves too few READs at once",
	ByApplication:      "the peer's application refused",
	VendorOptionDenied: "the peer does not support the ECE options",
}

func (r Reason) String() string {
	if text, ok := reasons[r]; ok {
		return text
	}
	return fmt.Sprintf("reject reason %d", uint16(r))
}

// Status is the outcome in a SIDR_REP or an APR.
type Status uint8

// The statuses that xroce sends.
const (
	SIDRSuccess    Status = 0
	SIDRNoListener Status = 1
	SIDRRejected   Status = 2
	APRUnsupported Status = 2
)
