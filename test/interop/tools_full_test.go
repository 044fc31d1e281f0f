//go:build full

package interop

import "testing"

func again(server string) string { return "while :; do " + server + "; done" }

func TestConformAgainstSoftRoCE(t *testing.T) {
	l := startBareLab(t)
	t.Run("one server", func(t *testing.T) { l.conform(t, perftestServer("write"), "--perftest", 25) })
	t.Run("write", func(t *testing.T) { l.conform(t, again(perftestServer("write")), "--perftest", 40) })
	t.Run("read", func(t *testing.T) { l.conform(t, again(perftestServer("read")), "--perftest --peer-access read", 10) })
	t.Run("atomic", func(t *testing.T) {
		l.conform(t, again(perftestServer("atomic")), "--perftest --peer-access atomic", 8)
	})
	t.Run("cm", func(t *testing.T) { l.conform(t, again("stdbuf -oL rping -s -d -S 4096"), "--cm --peer-size 4096", 30) })
}
