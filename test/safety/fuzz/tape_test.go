// Package fuzz_test gives made-up packets to the real responder and the real
// library, on a simulated network. No fuzzer would guess an ICRC or a key, so an
// input is a tape of choices, and most choices make a packet that is nearly right.
package fuzz_test

import (
	"encoding/binary"
	"flag"
	"math/rand/v2"
	"testing"
)

// A tape is a fuzzer's input. Past its end every choice is the first.
type tape struct{ rest []byte }

func (t *tape) more() bool { return len(t.rest) > 0 }

func (t *tape) uint(bytes int) uint64 {
	var b [8]byte
	t.rest = t.rest[copy(b[:bytes], t.rest):]
	return binary.LittleEndian.Uint64(b[:])
}

func (t *tape) below(n int) int {
	if n <= 256 {
		return int(t.uint(1)) % n
	}
	return int(t.uint(3)) % n
}

func (t *tape) oneIn(n int) bool { return t.below(n) == n-1 }

func pick[T any](t *tape, choices ...T) T { return choices[t.below(len(choices))] }

// near returns mostly the right value, sometimes one beside it, and rarely any.
func (t *tape) near(right uint64) uint64 {
	switch t.below(24) {
	case 21:
		return right + uint64(int8(t.uint(1)))
	case 22:
		return right + pick[uint64](t, 1, ^uint64(0), 8, 1<<23, 1<<31, 1<<32, 1<<63)
	case 23:
		return t.uint(8)
	}
	return right
}

const (
	// seedCount inputs from a seeded generator are each target's property test.
	seedCount = 300
	maxTape   = 1500
)

// fuzz runs check on seeded tapes, or on the fuzzer's. What setUp makes lasts for all.
func fuzz(f *testing.F, setUp func(testing.TB) (check func(*testing.T, *tape))) {
	random := rand.NewChaCha8([32]byte{})
	seeds := seedCount
	if flag.Lookup("test.fuzz").Value.String() != "" {
		seeds /= 20 // the fuzzer starts only once it has run them all
	}
	for i := range seeds {
		seed := make([]byte, (i+1)*maxTape/seeds)
		_, _ = random.Read(seed) // it never fails
		f.Add(seed)
	}
	current := &struct{ testing.TB }{f}
	check := setUp(current)
	f.Fuzz(func(t *testing.T, input []byte) {
		current.TB = t
		defer func() { current.TB = f }()
		check(t, &tape{input[:min(len(input), maxTape)]})
	})
}

func must(err error) {
	if err != nil {
		panic(err)
	}
}
