package agenda_test

import (
	"slices"
	"testing"
	"time"

	"pgregory.net/rapid"

	"github.com/xroce/xroce/testenv/internal/agenda"
)

func TestOrderIsThatOfAStableSort(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var (
			a     agenda.Agenda[int]
			times []time.Duration
			want  []int
		)
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				at := time.Duration(rapid.IntRange(0, 9).Draw(t, "at"))
				a.Add(at, len(times))
				want, times = append(want, len(times)), append(times, at)
				slices.SortStableFunc(want, func(i, j int) int { return int(times[i] - times[j]) })
			},
			"take": func(t *rapid.T) {
				if a.Due() == agenda.Never && len(want) == 0 {
					return
				}
				if at, item := a.Take(); item != want[0] || at != times[item] {
					t.Fatalf("took %d at %v, want %d", item, at, want[0])
				}
				want = want[1:]
			},
		})
	})
}
