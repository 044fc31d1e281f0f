package arena_test

import (
	"slices"
	"testing"

	"pgregory.net/rapid"

	"github.com/xroce/xroce/internal/rdma/arena"
)

func TestAgainstAMapOfEveryByte(t *testing.T) {
	const start, end = 10, 300
	type block struct{ offset, size int }
	rapid.Check(t, func(t *rapid.T) {
		a := arena.New(start, end)
		var taken [end]bool
		var blocks []block
		fits := func(offset, size, align int) bool {
			return offset >= start && offset%align == 0 && offset+size <= end && !slices.Contains(taken[offset:][:size], true)
		}
		mark := func(b block, value bool) { copy(taken[b.offset:], slices.Repeat([]bool{value}, b.size)) }
		t.Repeat(map[string]func(*rapid.T){
			"alloc": func(t *rapid.T) {
				size, align := rapid.IntRange(1, end).Draw(t, "size"), 1<<rapid.IntRange(0, 6).Draw(t, "align")
				if offset, ok := a.Alloc(size, align); ok {
					if !fits(offset, size, align) {
						t.Fatalf("got offset %d", offset)
					}
					blocks = append(blocks, block{offset, size})
					mark(block{offset, size}, true)
					return
				}
				for offset := range end {
					if fits(offset, size, align) {
						t.Fatalf("refused, with room at %d", offset)
					}
				}
			},
			"free": func(t *rapid.T) {
				if len(blocks) > 0 {
					i := rapid.IntRange(0, len(blocks)-1).Draw(t, "block")
					a.Free(blocks[i].offset, blocks[i].size)
					mark(blocks[i], false)
					blocks = slices.Delete(blocks, i, i+1)
				}
			},
			"": func(t *rapid.T) {
				if a.Unused() != (len(blocks) == 0) {
					t.Fatalf("Unused is %t with %d blocks", a.Unused(), len(blocks))
				}
			},
		})
	})
}
