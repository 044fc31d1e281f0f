package guest

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

const pollInterval = 20 * time.Millisecond

// A Job is a command in the guest. It is safe for concurrent use.
type Job struct {
	guest   *Guest
	command string
	files   string // The path of its script and output, less the extension.

	// The guest sets pid and status before it closes the matching channel.
	started, exited chan struct{}
	pid, status     int
}

// Result is what a command left.
type Result struct {
	Stdout, Stderr string
	// Status is the exit status as the shell gives it, or -1 while the command runs.
	Status int
}

// Run runs a command to its end. See Start and Job.Wait.
func (g *Guest) Run(ctx context.Context, command string) (Result, error) {
	job, err := g.Start(command)
	if err != nil {
		return Result{Status: -1}, err
	}
	return job.Wait(ctx)
}

// Start runs a command in the background, under bash as root, in the test's
// directory. $TMPDIR is scratch space and $SHARE is Share. With a Bridge, $GID4
// and $GID6 are the GID indexes of IPv4 and IPv6.
func (g *Guest) Start(command string) (*Job, error) {
	job := &Job{guest: g, command: command, started: make(chan struct{}), exited: make(chan struct{})}
	g.mu.Lock()
	index := len(g.jobs)
	job.files = filepath.Join(g.Share, strconv.Itoa(index))
	g.jobs = append(g.jobs, job)
	g.mu.Unlock()

	if err := os.WriteFile(job.files+".sh", []byte(command), 0o600); err != nil {
		return nil, err
	}
	_, _ = fmt.Fprintln(g.requests, index) // It fails only if the machine has stopped.
	select {
	case <-job.started:
		return job, nil
	case <-g.stopped:
		return nil, g.failure
	}
}

// Result returns the job's output so far.
func (j *Job) Result() Result {
	status := -1
	select {
	case <-j.exited:
		status = j.status
	default:
	}
	return Result{Stdout: readText(j.files + ".out"), Stderr: readText(j.files + ".err"), Status: status}
}

// Wait waits for the job to end, and kills it if ctx ends first. Any status but
// 0 is an error, which quotes the output.
func (j *Job) Wait(ctx context.Context) (Result, error) {
	var err error
	select {
	case <-j.exited:
		if j.status != 0 {
			err = fmt.Errorf("exit status %d", j.status)
		}
	case <-j.guest.stopped:
		err = j.guest.failure
	case <-ctx.Done():
		err = ctx.Err()
		j.Kill()
	}
	return j.Result(), j.explain(err)
}

// Await waits until the job has written text to either stream. Programs in C
// hold their output back unless they run under 'stdbuf -oL'.
func (j *Job) Await(ctx context.Context, text string) error {
	for {
		result := j.Result()
		if strings.Contains(result.Stdout, text) || strings.Contains(result.Stderr, text) {
			return nil
		}
		if result.Status >= 0 {
			return j.explain(fmt.Errorf("exit status %d before it wrote %q", result.Status, text))
		}
		select {
		case <-time.After(pollInterval):
		case <-j.guest.stopped:
			return j.explain(j.guest.failure)
		case <-ctx.Done():
			return j.explain(fmt.Errorf("waiting for %q: %w", text, ctx.Err()))
		}
	}
}

// Kill ends the job's process group, and waits for the job to exit.
func (j *Job) Kill() {
	if j.Result().Status >= 0 {
		return
	}
	// The process comes first, as it may not have formed its group yet.
	if _, err := j.guest.Start(fmt.Sprintf("kill -KILL -- %d -%[1]d", j.pid)); err != nil {
		return
	}
	select {
	case <-j.exited:
	case <-j.guest.stopped:
	}
}

func (j *Job) explain(err error) error {
	if err == nil {
		return nil
	}
	result := j.Result()
	return fmt.Errorf("in the guest, %q: %w\n%s%s", j.command, err, result.Stdout, result.Stderr)
}
