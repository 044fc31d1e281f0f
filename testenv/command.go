package testenv

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// The program plays these parts when it is started under their names.
const (
	enterRole    = "testenv-enter"
	watchdogRole = "testenv-watchdog"
	switchRole   = "testenv-switch"
	thisProgram  = "/proc/self/exe"
)

// pipeGrace is how long Wait lets a daemon hold a finished command's output open.
const pipeGrace = 5 * time.Second

func init() {
	var err error
	switch os.Args[0] {
	case enterRole:
		err = enterAndExec(os.Args[1], os.Args[2], os.Args[3], os.Args[4:])
	case watchdogRole:
		err = watch(os.Args[1:])
	case switchRole:
		err = runSwitch(os.Args[1])
	default:
		return
	}
	// Unlike os.Exit, these skip the hooks for coverage and the race detector.
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[0], err)
		unix.Exit(125)
	}
	unix.Exit(0)
}

// Command is exec.CommandContext for a process inside the namespace, with a
// /sys that shows the namespace's interfaces. The process and all that it
// starts are killed when the network is closed or this program ends.
//
// Entering takes root, so drop privileges with setpriv as the command, and not
// through SysProcAttr.
func (ns *Namespace) Command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Args = append([]string{enterRole, ns.Path(), strconv.FormatUint(ns.id.inode, 10), cmd.Path}, cmd.Args...)
	cmd.Path = thisProgram
	cmd.WaitDelay = pipeGrace
	return cmd
}

// enterAndExec runs during init, when the goroutine is locked to its thread.
func enterAndExec(path, inode, program string, args []string) error {
	errClosed := errors.New("the network is closed")
	ns, err := openNamespace(path)
	if err != nil || strconv.FormatUint(ns.id.inode, 10) != inode {
		return errors.Join(errClosed, err)
	}
	if err := ns.enter(); err != nil {
		return fmt.Errorf("enter the namespace: %w", err)
	}
	// If the owner still holds the namespace, the watchdog has yet to sweep it.
	if id, err := identify(path); err != nil || id != ns.id {
		return errClosed
	}
	if err := remountSys(); err != nil {
		return fmt.Errorf("mount the namespace's /sys: %w", err)
	}
	return fmt.Errorf("run %s: %w", program, unix.Exec(program, args, os.Environ()))
}

func remountSys() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return err
	}
	if err := unix.Mount("", "/", "", unix.MS_SLAVE|unix.MS_REC, ""); err != nil {
		return err
	}
	return unix.Mount("sysfs", "/sys", "sysfs", 0, "")
}
