package main

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"runtime/debug"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/xroce/xroce/cmd/xroce/logfile"
	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/cgroup"
	"github.com/xroce/xroce/internal/namespace"
)

const (
	// The pause before a restart doubles from the first to the last, and starts
	// over once an agent has lived as long as the last.
	firstRestartPause = time.Second
	lastRestartPause  = 30 * time.Second
	// leftoverInterval is how often a pause looks whether a restart is still wanted.
	leftoverInterval = 100 * time.Millisecond
	// abandonedInterval is how often it looks whether the namespace is still in use.
	abandonedInterval = time.Second
)

// A supervisor starts an agent, and another each time that one dies. It exits as
// soon as the dead agent's program is no longer there to take over.
type supervisor struct {
	index       int
	supervision agent.Supervision
	namespace   *namespace.Handle
	watch       namespaceWatch
	cgroups     *cgroup.Hierarchy // nil if none is mounted
	logFile     *logfile.Log      // nil if there is nowhere to write
	log         *zap.Logger

	signals  <-chan os.Signal
	stopping bool
	// keepLog is set while the log has the only record of why the last agent stopped.
	keepLog bool
}

// supervise fails only if the first agent does not start.
func supervise(index int, parent reporter) (err error) {
	s := &supervisor{index: index, signals: stopSignals(), log: zap.NewNop()}
	if s.namespace, err = namespace.Current(); err != nil {
		return err
	}
	s.supervision = agent.Supervision{PID: os.Getpid(), Names: s.namespace.Names()}
	s.watch.inode = s.namespace.Inode()
	s.cgroups, _ = cgroup.Open() // the agent logs the reason
	if s.logFile, err = logfile.Open(s.namespace.Inode(), index); err == nil {
		defer s.closeLog()
		s.log, s.supervision.Log = newLogger(s.logFile), s.logFile.File().Name()
		_ = debug.SetCrashOutput(s.logFile.File(), debug.CrashOptions{})
	}
	running, err := s.start()
	if err != nil {
		return err
	}
	parent.finish(nil)
	if len(running.programs) == 0 { // In socket mode, nothing is left for a restart to take over.
		if err := s.await(running); err != nil {
			s.keepLog = true
			s.log.Error("the agent is down", zap.Error(err))
		}
		return nil
	}

	for pause := firstRestartPause; ; pause = min(2*pause, lastRestartPause) {
		if began := time.Now(); running != nil {
			err = s.await(running)
			if time.Since(began) >= lastRestartPause {
				pause = firstRestartPause
			}
		}
		if err != nil {
			s.log.Error("the agent is down", zap.Error(err), zap.Duration("restart in", pause))
		}
		// An agent that has handed over is needed again if its successor fails to start.
		if !s.pause(pause) {
			return nil
		}
		running, err = s.start()
	}
}

// closeLog leaves a log that is kept to the next attach or detach.
func (s *supervisor) closeLog() {
	if s.keepLog {
		_ = s.logFile.File().Close()
	} else {
		_ = s.logFile.Close()
	}
}

// start returns an agent that serves.
func (s *supervisor) start() (*child, error) {
	c, err := startChild(role{Index: s.index, Supervision: &s.supervision}, func(cmd *exec.Cmd) {
		if s.logFile != nil {
			cmd.Stderr = s.logFile.File()
		}
		if s.cgroups != nil {
			s.cgroups.PassTo(cmd)
		}
	})
	if err != nil {
		return nil, err
	}
	if err := c.awaitReady(); err != nil {
		c.readToEnd()
		// It may have got as far as replacing the program.
		s.supervision.Leftover = append(s.supervision.Leftover, c.programs...)
		return nil, err
	}
	return c, nil
}

// await returns when the agent exits. It passes signals on, and stops an agent
// whose namespace has been abandoned.
func (s *supervisor) await(running *child) error {
	exit := make(chan error)
	go func() {
		running.readToEnd()
		exit <- running.Wait()
	}()
	ticker := time.NewTicker(abandonedInterval)
	defer ticker.Stop()
	for {
		select {
		case err := <-exit:
			s.supervision.Leftover = running.programs
			s.keepLog = running.ProcessState.ExitCode() == exitUnasked
			if s.keepLog {
				return nil
			}
			return err
		case signal := <-s.signals:
			s.stopping = true
			_ = running.Process.Signal(signal) // it may have just exited
		case <-ticker.C:
			if s.abandoned() {
				s.stopping = true
				_ = running.Process.Signal(syscall.SIGTERM)
			}
		}
	}
}

// abandoned is never true of a namespace with a name, which lasts until that is deleted.
func (s *supervisor) abandoned() bool {
	return len(s.supervision.Names) == 0 && len(s.namespace.Names()) == 0 && s.watch.abandoned()
}

// pause reports whether a restart is still wanted after that long.
func (s *supervisor) pause(length time.Duration) bool {
	for end := time.Now().Add(length); ; {
		switch {
		case errors.Is(s.supervision.CheckLeftover(s.index), agent.ErrNoLeftover):
			s.warn(agent.RemoveMoved(s.namespace, s.supervision.Leftover...))
			return false
		case s.stopping || s.namespace.Deleted(s.supervision.Names) || s.abandoned():
			s.detach()
			return false
		case time.Now().After(end):
			return true
		}
		select {
		case <-s.signals:
			s.stopping = true
		case <-time.After(leftoverInterval):
		}
	}
}

// detach does what the agent would have, were it alive.
func (s *supervisor) detach() {
	iface, err := net.InterfaceByIndex(s.index)
	if err == nil {
		err = agent.RemoveLeftover(iface, true)
	}
	s.warn(err)
}

func (s *supervisor) warn(err error) {
	if err != nil {
		s.log.Warn("cannot remove the program", zap.Error(err))
	}
}
