package main

import (
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
)

func TestDeviceOpensWithoutSysfs(t *testing.T) {
	t.Parallel()
	pair := attachedPair(t, "")
	const hidden = `mount -t tmpfs sys /sys && exec "$0" "$@"`
	perf := []string{"--mount", "sh", "-c", hidden, xrocetest.Binary(t), "perf", "write_bw", "-n", "10"}
	xrocetest.Start(t, pair.B.Namespace, "unshare", perf...)
	xrocetest.Run(t, pair.A.Namespace, "unshare", append(perf, pair.B.IPv4.String())...)
}
