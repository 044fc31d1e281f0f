package xrocetest

import (
	"testing"
	"time"
)

// Patience is how long a test waits for what should take moments. It only has to
// tell a hang from a busy or emulated machine.
const Patience = time.Minute

// Eventually waits until a condition holds.
func Eventually(tb testing.TB, what string, holds func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(Patience); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("still waiting for %s after %v", what, Patience)
		}
	}
}
