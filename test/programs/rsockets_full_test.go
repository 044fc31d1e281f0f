//go:build full

package programs

import (
	"context"
	"fmt"
	"path/filepath"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
)

func TestRsocketsWithSoftRoCE(t *testing.T) {
	s := startSoftRoCE(t)
	s.exchange(t,
		rstream("rstream", "-T b -S 64 -C 1000"),
		rstream("rstream", "-T b -B 20000 -S 100001 -C 5"),
		rstream("rstream", "-T b -S 4000000 -C 2"),
		rstream("riostream", "-T b -S 100000 -C 1 -I 3"),
	)
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	t.Run("rcopy/xroce is client", func(t *testing.T) {
		source, target, check := randomFile(t, s.guest.Share)
		server, err := s.guest.Start("rcopy")
		if err != nil {
			t.Fatal(err)
		}
		defer server.Kill()
		if _, err := s.guest.Run(ctx, "until rdma resource show cm_id | grep -q LISTEN; do sleep 0.1; done"); err != nil {
			t.Fatal(err, server.Result())
		}
		// The server maps its file, which the shared folder does not allow.
		s.run(t, fmt.Sprintf("rcopy %s %s:/run/copy", source, s.guest.IPv4))
		if _, err := s.guest.Run(ctx, "cp /run/copy $SHARE/"+filepath.Base(target)); err != nil {
			t.Fatal(err)
		}
		check()
	})
	t.Run("rcopy/xroce is server", func(t *testing.T) {
		source, target, check := randomFile(t, s.guest.Share)
		s.serve(t, "rcopy")
		if _, err := s.guest.Run(ctx, fmt.Sprintf("rcopy $SHARE/%s %s:%s", filepath.Base(source), s.IPv4, target)); err != nil {
			t.Fatal(err)
		}
		check()
	})
}

// The latest librspreload.so also takes over epoll.
func TestLatestPreload(t *testing.T) {
	l, tree := startLab(t), useDistribution(t, "conda-forge")
	t.Setenv("LD_PRELOAD", filepath.Join(tree, "lib/rsocket/librspreload.so"))
	l.exchange(t,
		rstream("rstream", "-T s -T a -T b -S 100000 -C 10"),
		symmetric("testdata/epoll-echo PORT", "^echoed$", 100),
	)
}
