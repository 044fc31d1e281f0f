package agent

import (
	"os"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"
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
			_, queue, _ := pool.bind(1, kernel)
			first <- queue
		}()
		synctest.Wait()
		if _, queue, err := pool.bind(1, kernel); queue != noQueue || err != nil || time.Since(start) != 0 {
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
			if _, queue, err := pool.bind(1, busy); queue != noQueue || err != nil || time.Since(start) != patience {
				t.Errorf("got queue %d, %v, after %v; want none after %v", queue, err, time.Since(start), patience)
			}
		}
		if _, queue, _ := pool.bind(1, func(int) (*os.File, error) { return os.Stdin, nil }); queue != 0 {
			t.Errorf("once it is free, got queue %d", queue)
		}
	})
}
