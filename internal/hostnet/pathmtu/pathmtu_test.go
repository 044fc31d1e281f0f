package pathmtu

import (
	"context"
	"errors"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/testenv"
)

func TestAProbeIgnoresWhatALongerOneHasDrawn(t *testing.T) {
	r := testenv.StartRouted(t, 1, testenv.Options{})
	for _, router := range r.Routers {
		if out, err := router.Command(t.Context(), "ip", "link", "set", r.Routes[0], "mtu", "1500").CombinedOutput(); err != nil {
			t.Fatal(err, string(out))
		}
	}
	for _, way := range []Way{{Local: r.A.IPv4, Peer: r.B.IPv4}, {Local: r.A.IPv6, Peer: r.B.IPv6}} {
		var short, long probe
		if err := r.A.Do(func() (err error) {
			if short, err = newEcho(way, 1500); err == nil {
				long, err = newEcho(way, 1501)
			}
			return err
		}); err != nil {
			t.Fatal(err)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
		defer cancel()
		if err := long.exchange(ctx); !errors.Is(err, unix.EMSGSIZE) {
			t.Errorf("the long probe to %s: %v", way.Peer, err)
		}
		if err := short.exchange(ctx); err != nil {
			t.Errorf("the short probe to %s: %v", way.Peer, err)
		}
	}
}
