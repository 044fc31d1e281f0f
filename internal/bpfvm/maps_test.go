package bpfvm_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/bpfvm"
)

func TestAHashKeepsWhatItIsGivenUpToItsLimit(t *testing.T) {
	const entries, keys = 4, 7
	spec := &ebpf.MapSpec{Type: ebpf.Hash, KeySize: 1, ValueSize: 4, MaxEntries: entries}
	machine, err := bpfvm.New(&ebpf.CollectionSpec{Maps: map[string]*ebpf.MapSpec{"hash": spec}}, nil, 1)
	if err != nil {
		t.Fatal(err)
	}
	defer machine.Close()
	hash, model, random := machine.Map("hash"), map[uint8]uint32{}, rand.New(rand.NewPCG(1, 2))

	for step := range uint32(2000) {
		key := uint8(random.IntN(keys))
		_, exists := model[key]
		var got, want error
		switch {
		case random.IntN(3) == 0:
			got = hash.Delete(key)
			delete(model, key)
			if !exists {
				want = ebpf.ErrKeyNotExist
			}
		case !exists && len(model) == entries:
			got, want = hash.Put(key, step), unix.E2BIG
		default:
			got = hash.Put(key, step)
			model[key] = step
		}
		if !errors.Is(got, want) {
			t.Fatalf("step %d: got %v, want %v", step, got, want)
		}
		for key := range uint8(keys) {
			var value uint32
			err := hash.Lookup(key, &value)
			if want, exists := model[key]; value != want || exists != (err == nil) {
				t.Fatalf("step %d: key %d has %d (%v), and the model is %v", step, key, value, err, model)
			}
		}
	}
}
