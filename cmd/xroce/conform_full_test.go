//go:build full

package main

import (
	"testing"

	"github.com/xroce/xroce/cmd/xroce/conform"
	"github.com/xroce/xroce/testenv"
)

func TestXrocePassesEveryCase(t *testing.T) {
	t.Parallel()
	if got, want := len(conformByNumbers(t, testenv.StartPair(t, testenv.Options{}), "")), len(conform.Cases()); got != want {
		t.Errorf("%d of %d cases ran", got, want)
	}
}
