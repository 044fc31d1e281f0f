//go:build full

package safety_test

import "testing"

func TestAThousandRestarts(t *testing.T) { restart(t, 1000) }
