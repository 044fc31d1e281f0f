package transport_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// Only a race decides which core handles a frame, so this looks at the step before.
func TestStreamKnocksAtTheLibrarysSocket(t *testing.T) {
	for _, ipv6 := range []bool{false, true} {
		pair := testenv.StartPair(t, testenv.Options{})
		w := rig.OnPair(t, pair, loader.Native, loader.Native)
		received := func() (datagrams float64) {
			err := pair.B.Do(func() error {
				thread, err := procfs.NewProc(unix.Gettid())
				if err != nil {
					return err
				}
				v4, err4 := thread.Snmp()
				v6, err6 := thread.Snmp6()
				if err = errors.Join(err4, err6); err == nil {
					datagrams = *v4.Udp.InDatagrams + *v6.Udp6.InDatagrams
				}
				return err
			})
			if err != nil {
				t.Fatal(err)
			}
			return datagrams
		}
		w.Once(t, fmt.Sprint("IPv6=", ipv6), func(c *rig.Case) {
			c.IPv6, c.Ordinary = ipv6, true
			a, b := c.Connect(verbs.RC)
			const seed = pattern.Seed(7)
			seed.Fill(a.MR.Bytes())
			c.Await("the knock", func() bool {
				a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, c.Size), Remote: b.At(0)})
				for range 100 {
					c.B.Progress()
				}
				return received() > 0
			})
			b.Synchronize()
			c.Holds(b.MR.Bytes(), seed)
		})
	}
}
