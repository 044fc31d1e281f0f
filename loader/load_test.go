package loader_test

import (
	"errors"
	"testing"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

func TestCountersOutliveTheirContext(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if rejected, ok := errors.AsType[*ebpf.VerifierError](err); ok {
			t.Fatalf("%-40v", rejected)
		} else if err != nil {
			t.Fatal(err)
		}
	}
	device, err := loader.Load()
	must(err)
	defer device.Close()

	for round := range uint64(2) {
		context, err := device.NewContext(7, loader.Owner{Queue: -1})
		must(err)
		if _, err := device.NewContext(7, loader.Owner{}); err == nil {
			t.Error("a slot was given out twice")
		}
		files, err := context.Files()
		must(err)
		state, err := maps.Open(context.Slot, files)
		must(err)
		state.Context.Counters.Retransmits += 5

		check := func(when string) {
			counters, err := device.Counters()
			must(err)
			if got, want := counters["retransmits"], 5*(round+1); got != want {
				t.Errorf("%s: retransmits = %d, want %d", when, got, want)
			}
		}
		check("open")
		must(state.Close())
		must(context.Close())
		check("closed")
	}
}
