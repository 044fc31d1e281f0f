package loader

import (
	"testing"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/testenv"
)

// The veth's peer stands in for a driver that restarts.
func TestAChangeWaitsForTheCarrierThatItTook(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	setPeer := func(set func(netlink.Link) error) error {
		return pair.B.Do(func() error { return set(&netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: pair.B.Index}}) })
	}
	var h *hook
	if err := pair.A.Do(func() (err error) { h, err = openHook(pair.A.Index); return err }); err != nil {
		t.Fatal(err)
	}
	defer h.close()

	raised := make(chan error, 1)
	err := h.awaitingLink(func() error {
		defer time.AfterFunc(100*time.Millisecond, func() { raised <- setPeer(netlink.LinkSetUp) })
		return setPeer(netlink.LinkSetDown)
	})
	if err != nil {
		t.Fatal(err)
	}
	if link, err := h.link(); err != nil || link.Attrs().RawFlags&unix.IFF_LOWER_UP == 0 {
		t.Errorf("it returned with no carrier (%v)", err)
	}
	if err := <-raised; err != nil {
		t.Fatal(err)
	}
}
