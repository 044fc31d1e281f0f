package xrocetest

import (
	"encoding/json"
	"net/netip"

	"github.com/xroce/xroce/verbs"
)

// TakeOffer opens the only device and connects a new End to an Offer in JSON. It
// is for the processes that a test starts.
func TakeOffer(offer string) (*verbs.Device, *End, error) {
	var peer Offer
	if err := json.Unmarshal([]byte(offer), &peer); err != nil {
		return nil, nil, err
	}
	device, err := verbs.Open("", verbs.Options{})
	if err != nil {
		return nil, nil, err
	}
	end, err := NewEnd(device, netip.Addr{})
	if err != nil {
		return nil, nil, err
	}
	return device, end, end.Connect(peer)
}
