//go:build full

package interop

import "testing"

func TestConformAgainstSoftRoCE(t *testing.T) {
	l := startBareLab(t)
	t.Run("write", func(t *testing.T) { l.conform(t, "ib_write_bw -x $GID4 -F", "--perftest", 15) })
	t.Run("read", func(t *testing.T) { l.conform(t, "ib_read_bw -x $GID4 -F", "--perftest --peer-access read", 8) })
	t.Run("atomic", func(t *testing.T) { l.conform(t, "ib_atomic_bw -x $GID4 -F", "--perftest --peer-access atomic", 6) })
	t.Run("cm", func(t *testing.T) { l.conform(t, "rping -s -d -S 4096", "--cm --peer-size 4096", 25) })
}
