package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime/debug"
	"time"

	"github.com/prometheus/procfs"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/verbs"
)

const manyQPs, idleQPs = 16384, 1024

func scaleRows() []row {
	timing := func(name string, run func(context.Context, *lab) (report.Sample, error)) trial {
		return trial{name: name, run: run, unmetered: true}
	}
	many := trial{name: "16,384 QPs", run: connectedQPs, checks: true}
	attach := timing("attach", attachTime)
	attach.network = bare
	const s setting = "Native XDP, MTU 9000"
	one, busy := xrocePerf(native, writeRate, "--standard"), xrocePerf(native, writeRate, "--standard -q 1024")
	return []row{
		s.row("64 B WRITE rate, 1,024 busy QPs", report.Rate, busy, one, target(0.8, 1)),
		s.row("Memory for each of 16,384 QPs", report.Memory, many, noPeer, noTarget),
		s.row("Share of a core for 1,024 idle QPs", report.Load, timing("idle", idleLoad), noPeer, noTarget),
		s.row("Attach", report.Elapsed, attach, noPeer, noTarget),
		s.row("Open a context", report.Elapsed, timing("open", openTime), noPeer, noTarget),
		s.row("Register 1 MiB of Go's heap", report.Elapsed, timing("register", registerTime), noPeer, noTarget),
		s.row("CM connections, made and closed", report.Rate, timing("connect", connectionRate), noPeer, noTarget),
	}
}

// connectedQPs counts all growth of the process against the QPs: that includes
// their smallest queues, and their share of two contexts.
func connectedQPs(ctx context.Context, l *lab) (sample report.Sample, err error) {
	const size = 8
	before, err := residentBytes()
	if err != nil {
		return sample, err
	}
	err = l.withEnds(func(a, b *end) error {
		source, errA := a.memory(size * manyQPs)
		target, errB := b.memory(size * manyQPs)
		qps, err := connectMany(a, b, manyQPs)
		if err := errors.Join(errA, errB, err); err != nil {
			return err
		}
		contents.Fill(source.Bytes())
		for i, qp := range qps {
			write := verbs.SendWR{Op: verbs.Write, Local: source.Slice(size*i, size), Remote: target.Region().At(size * i)}
			if _, err := qp.PostSend(write); err != nil {
				return err
			}
			if _, err := a.collect(ctx); err != nil {
				return err
			}
		}
		after, err := residentBytes()
		sample = figure(report.Memory, float64(after-before)/kib/(2*manyQPs))
		sample.Messages, sample.Size = uint64(len(qps)), size
		return errors.Join(err, contents.Check(target.Bytes()))
	})
	return sample, err
}

func residentBytes() (int, error) {
	debug.FreeOSMemory()
	self, err := procfs.Self()
	if err != nil {
		return 0, err
	}
	memory, err := self.ProcSMapsRollup()
	return int(memory.Rss), err
}

// idleLoad is the CPU time of both agents and of this process, for each device.
func idleLoad(_ context.Context, l *lab) (sample report.Sample, err error) {
	pids := []int{os.Getpid()}
	for _, host := range l.Hosts {
		err := host.Do(func() error {
			status, err := client.Ask(host.Interface, protocol.GetStatus)
			pids = append(pids, status.AgentPID)
			return err
		})
		if err != nil {
			return sample, err
		}
	}
	err = l.withEnds(func(a, b *end) error {
		if _, err := connectMany(a, b, idleQPs); err != nil {
			return err
		}
		debug.FreeOSMemory() // Otherwise the runtime tidies up after earlier cases.
		time.Sleep(l.duration / 2)
		before, errBefore := cpuTime(pids)
		start := time.Now()
		time.Sleep(3 * l.duration)
		after, errAfter := cpuTime(pids)
		sample = figure(report.Load, 100*(after-before).Seconds()/time.Since(start).Seconds()/2)
		return errors.Join(errBefore, errAfter)
	})
	return sample, err
}

func cpuTime(pids []int) (total time.Duration, err error) {
	for _, pid := range pids {
		var used unix.Timespec
		// This is the clock that clock_getcpuclockid(3) returns.
		if err := unix.ClockGettime(^int32(pid)<<3|2, &used); err != nil {
			return 0, fmt.Errorf("the CPU time of process %d: %w", pid, err)
		}
		total += time.Duration(used.Nano())
	}
	return total, nil
}

func attachTime(ctx context.Context, l *lab) (report.Sample, error) {
	start := time.Now()
	err := l.setMode(ctx, modes[native])
	return figure(report.Elapsed, micros(time.Since(start))/float64(len(l.Hosts))), err
}

// meanTime repeats a step, which returns the time that counts, for the lab's duration.
func (l *lab) meanTime(step func() (time.Duration, error)) (report.Sample, error) {
	var total time.Duration
	var steps float64
	for start := time.Now(); steps == 0 || time.Since(start) < l.duration; steps++ {
		took, err := step()
		if err != nil {
			return report.Sample{}, err
		}
		total += took
	}
	return figure(report.Elapsed, micros(total)/steps), nil
}

func openTime(_ context.Context, l *lab) (report.Sample, error) {
	return l.meanTime(func() (time.Duration, error) {
		start := time.Now()
		e, err := openEnd(l.A)
		if err != nil {
			return 0, err
		}
		took := time.Since(start)
		return took, e.Close()
	})
}

func registerTime(_ context.Context, l *lab) (report.Sample, error) {
	e, err := openEnd(l.A)
	if err != nil {
		return report.Sample{}, err
	}
	defer e.Close()
	memory := make([]byte, mib)
	return l.meanTime(func() (time.Duration, error) {
		start := time.Now()
		mr, err := e.pd.Register(memory, everyAccess)
		if err != nil {
			return 0, err
		}
		took := time.Since(start)
		return took, mr.Close()
	})
}
