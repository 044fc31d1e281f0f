//go:build full

package cm_test

import "testing"

func TestThousandClosedStreamsGiveTheirMemoryBack(t *testing.T) { closeStreams(t, 1000) }
