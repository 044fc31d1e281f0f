//go:build full

package translate_test

import "testing"

// This compiles the standard library for a second architecture.
func TestTheCompilerKeepsEveryAccessInOrderEverywhere(t *testing.T) {
	for _, arch := range []string{"amd64", "arm64"} {
		t.Run(arch, func(t *testing.T) { checkOrder(t, arch) })
	}
}
