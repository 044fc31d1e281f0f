package notify_test

import (
	"context"
	"errors"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/xroce/xroce/internal/notify"
)

func TestDescriptorIsReadableWhileEventsWait(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		q, err := notify.New[int]()
		if err != nil {
			t.Fatal(err)
		}
		defer q.Close()
		var model []int
		withdraw := func(t *rapid.T) int {
			event := rapid.IntRange(0, 3).Draw(t, "event")
			model = slices.DeleteFunc(model, func(e int) bool { return e == event })
			return event
		}
		next := func(t *rapid.T) {
			if got, ok := q.Next(); ok != (len(model) > 0) || ok && got != model[0] {
				t.Fatalf("Next gave %d, %t with %v waiting", got, ok, model)
			}
			model = model[min(1, len(model)):]
		}
		t.Repeat(map[string]func(*rapid.T){
			"add": func(t *rapid.T) {
				event := withdraw(t)
				model = append(model, event)
				q.Add(event)
			},
			"remove": func(t *rapid.T) { q.Remove(withdraw(t)) },
			"next":   next,
			"read and next": func(t *rapid.T) {
				if len(model) > 0 {
					if _, err := unix.Read(q.FD(), make([]byte, 8)); err != nil {
						t.Fatal(err)
					}
				}
				next(t)
			},
			"": func(t *rapid.T) {
				n, err := unix.Poll([]unix.PollFd{{Fd: int32(q.FD()), Events: unix.POLLIN}}, 0)
				if err == nil && n != min(1, len(model)) {
					t.Fatalf("poll gave %d with %v waiting", n, model)
				}
			},
		})
	})
}

func TestWait(t *testing.T) {
	q, err := notify.New[int]()
	if err != nil {
		t.Fatal(err)
	}
	go q.Add(7)
	if event, err := q.Wait(t.Context()); event != 7 || err != nil {
		t.Errorf("got %d, %v", event, err)
	}
	ctx, cancel := context.WithCancel(t.Context())
	go cancel()
	if _, err := q.Wait(ctx); !errors.Is(err, context.Canceled) {
		t.Errorf("with a canceled context: %v", err)
	}
	go q.Close()
	if _, err := q.Wait(t.Context()); !errors.Is(err, os.ErrClosed) {
		t.Errorf("after Close: %v", err)
	}
}
