package main

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/prometheus/procfs"

	"github.com/xroce/xroce/bench/report"
)

// A reading is the link's and the machine's counters at one moment.
type reading struct {
	at            time.Time
	bytes, frames uint64
	cpus          int
	// unused is the seconds for which the CPUs have been idle or stolen. The kernel
	// times those, whereas it only samples the busy states.
	unused float64
}

func (l *lab) read(n network) (reading, error) {
	link, err := l.link(n)
	if err != nil {
		return reading{}, err
	}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return reading{}, err
	}
	stat, err := proc.Stat()
	counts, cpu := link.Statistics, stat.CPUTotal
	return reading{
		at: time.Now(), bytes: counts.TxBytes + counts.RxBytes, frames: counts.TxPackets + counts.RxPackets,
		cpus: len(stat.CPU), unused: cpu.Idle + cpu.Iowait + cpu.Steal,
	}, err
}

// meter runs a trial, and reads the counters before, during and after it.
func (l *lab) meter(ctx context.Context, t trial) (report.Sample, error) {
	first, err := l.read(t.network)
	if err != nil {
		return report.Sample{}, err
	}
	var sample report.Sample
	ended := make(chan error)
	go func() {
		var err error
		sample, err = t.run(ctx, l)
		ended <- err
	}()
	// Reading takes time from the trial, and more of it under emulation.
	ticks := time.NewTicker(time.Duration(40*min(l.slowdown, 10)) * time.Millisecond)
	defer ticks.Stop()
	readings, last := []reading{first}, first
	for running := true; running; {
		var runErr, readErr error
		select {
		case runErr = <-ended:
			running = false
		case <-ticks.C:
		}
		last, readErr = l.read(t.network)
		readings, err = append(readings, last), errors.Join(err, runErr, readErr)
	}
	sample.LinkBytes, sample.LinkFrames = last.bytes-first.bytes, last.frames-first.frames
	sample.Cores = busyCores(readings)
	return sample, err
}

// busyCores looks only at the readings between 5% and 95% of the traffic, which
// leaves out a program's start and end. It returns 0 if they span too little for
// the kernel's units of 10 ms.
func busyCores(readings []reading) float64 {
	begin, end := readings[0].bytes, readings[len(readings)-1].bytes
	margin := (end - begin) / 20
	steady := slices.DeleteFunc(slices.Clone(readings), func(r reading) bool {
		return r.bytes <= begin+margin || r.bytes >= end-margin
	})
	if len(steady) == 0 {
		return 0
	}
	from, to := steady[0], steady[len(steady)-1]
	span := to.at.Sub(from.at)
	if span < 100*time.Millisecond {
		return 0
	}
	return max(0, float64(to.cpus)-(to.unused-from.unused)/span.Seconds())
}

// counted completes a trial of a program that takes a count and no time. A short
// pilot run finds the count that fills the time, and each run corrects it.
func counted(t trial, size int, run func(ctx context.Context, l *lab, count uint64) (report.Sample, error)) trial {
	const fewest = 4
	var rate float64
	paced := func(ctx context.Context, l *lab, count int) (report.Sample, error) {
		sample, err := run(ctx, l, uint64(max(count, fewest)))
		rate = sample.Figures[report.Rate]
		return sample, err
	}
	t.pace = func(ctx context.Context, l *lab) (err error) {
		if rate != 0 {
			return nil
		}
		// In a short run both ends may share a core throughout, so the pilot grows.
		for count := min(2000, 128<<20/size) / l.slowdown; err == nil; {
			_, err = paced(ctx, l, count)
			full := int(rate * l.duration.Seconds())
			if count < fewest || count >= full/8 {
				break
			}
			count = full / 2
		}
		return err
	}
	t.run = func(ctx context.Context, l *lab) (report.Sample, error) {
		return paced(ctx, l, int(rate*l.duration.Seconds()))
	}
	return t
}
