package xrocetest

import (
	"fmt"
	"os"
	"runtime"
	"strconv"
	"strings"
	"testing"
)

// LiveHeap returns the bytes that this process's goroutines can reach, stacks included.
func LiveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc + stats.StackInuse)
}

// Descriptors counts those of a process.
func Descriptors(tb testing.TB, pid int) int {
	tb.Helper()
	entries, err := os.ReadDir(fmt.Sprintf("/proc/%d/fd", pid))
	if err != nil {
		tb.Fatal(err)
	}
	return len(entries)
}

// AnonymousKiB returns how much of a process's resident memory is its own.
func AnonymousKiB(pid int) (kib int, err error) {
	err = scanStatus(pid, "RssAnon", &kib)
	return kib, err
}

// Exited reports whether a process has ended, even if nobody has reaped it.
func Exited(pid int) bool {
	var state string
	var threads int
	return scanStatus(pid, "State", &state) != nil || state == "Z" && (scanStatus(pid, "Threads", &threads) != nil || threads == 1)
}

// InState reports whether each thread of a process has that state of proc(5).
func InState(pid int, want string) bool {
	threads, err := os.ReadDir(fmt.Sprintf("/proc/%d/task", pid))
	for _, thread := range threads {
		var state string
		if id, _ := strconv.Atoi(thread.Name()); scanStatus(id, "State", &state) != nil || state != want {
			return false
		}
	}
	return err == nil
}

func scanStatus[T int | string](pid int, field string, value *T) error {
	text, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return err
	}
	_, rest, _ := strings.Cut(string(text), "\n"+field+":")
	_, err = fmt.Sscan(rest, value)
	return err
}
