//go:build full

package congestion_test

import "testing"

func TestIncastOf256Hosts(t *testing.T) { checkIncastOf256(newWorld(t, 256)) }
