package agent

import (
	"os"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet"
)

func TestOnlyOneOpenWaitsForADrainingQueue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := newQueuePool()
		pool.release(0)
		start := time.Now()
		kernel := func(int) (*os.File, error) {
			if time.Since(start) < releaseTime/2 {
				return nil, unix.EBUSY
			}
			return os.Stdin, nil
		}
		first := make(chan int)
		go func() {
			_, queue, _ := pool.bind([]int{0}, kernel)
			first <- queue
		}()
		synctest.Wait()
		if _, queue, err := pool.bind([]int{0}, kernel); queue != noQueue || err != nil || time.Since(start) != 0 {
			t.Errorf("the second open got queue %d, %v, after %v", queue, err, time.Since(start))
		}
		if queue := <-first; queue != 0 {
			t.Errorf("the first open got queue %d", queue)
		}
	})
}

func TestQueueHeldElsewhereIsGivenUp(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := newQueuePool()
		pool.release(0)
		busy := func(int) (*os.File, error) { return nil, unix.EBUSY }
		for _, patience := range []time.Duration{releaseTime, 0} {
			start := time.Now()
			if _, queue, err := pool.bind([]int{0}, busy); queue != noQueue || err != nil || time.Since(start) != patience {
				t.Errorf("got queue %d, %v, after %v; want none after %v", queue, err, time.Since(start), patience)
			}
		}
		if _, queue, _ := pool.bind([]int{0}, func(int) (*os.File, error) { return os.Stdin, nil }); queue != 0 {
			t.Errorf("once it is free, got queue %d", queue)
		}
	})
}

func TestZeroCopyNeedsAQueueThatReceivesNothing(t *testing.T) {
	queues := hostnet.Queues{Transmit: 4, RSS: []uint32{1, 2, 1, 2}}
	for queue, safe := range map[int]bool{-1: false, 0: false, 2: false, 3: true, 4: false} {
		if err := checkSetAside(queues, queue); (err == nil) != safe {
			t.Errorf("queue %d: %v", queue, err)
		}
	}
	if checkSetAside(hostnet.Queues{Transmit: 4}, 3) == nil {
		t.Error("a queue was trusted without an RSS table")
	}
	if got, want := queueOrder(queues, []int{3, 9}), []int{3, 0, 1, 2}; !slices.Equal(got, want) {
		t.Errorf("queues are tried in the order %v, want %v", got, want)
	}
}
