package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// workerName is the name under which the test program plays an application.
const workerName = "worker"

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) != workerName {
		os.Exit(m.Run())
	}
	if err := work(os.Args[1], os.Args[2:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// work connects to the peer of an offer, prints its own, and serves until the
// device goes. It first leaves its descriptors to the command heir, if any.
func work(offer string, heir []string) error {
	device, end, err := xrocetest.TakeOffer(offer)
	if err != nil {
		return err
	}
	if len(heir) > 0 {
		if err := bequeath(heir); err != nil {
			return err
		}
	}
	if err := json.NewEncoder(os.Stdout).Encode(end.Offer); err != nil {
		return err
	}
	for {
		event, err := device.Events().Wait(context.Background())
		if err != nil || event.Type == verbs.EventDeviceRemoved {
			return errors.Join(err, device.Close())
		}
	}
}

// bequeath starts a child that holds every socket, as one made by fork would.
func bequeath(command []string) error {
	files := []uintptr{0, 1, 2}
	for fd := 3; fd < 256; fd++ {
		if _, err := syscall.GetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_TYPE); err == nil {
			files = append(files, uintptr(fd))
		}
	}
	_, err := syscall.ForkExec(command[0], command, &syscall.ProcAttr{Files: files})
	return err
}

// install copies a program to where any user can run it.
func install(t *testing.T, program, name string) string {
	t.Helper()
	dir := t.TempDir()
	check(t, os.Chmod(filepath.Dir(dir), 0o755))
	path := filepath.Join(dir, name)
	// Written here, it could stay open in a child that another test is forking.
	if out, err := exec.CommandContext(t.Context(), "install", "-m", "755", program, path).CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, out)
	}
	return path
}

// asUser returns the start of a command that runs with no privileges.
func asUser(groups string) []string {
	return []string{"setpriv", "--reuid=4000", "--regid=4000", "--groups=" + groups}
}

// A worker is an application in a process of its own, and this process's end of
// a connection to it.
type worker struct {
	*xrocetest.Process
	*xrocetest.End
}

// startWorker runs a worker on a host, between the arguments before and after.
func startWorker(t *testing.T, host *testenv.Host, local *verbs.Device, before []string, after ...string) worker {
	t.Helper()
	end, err := xrocetest.NewEnd(local, netip.Addr{})
	check(t, err)
	offer, err := json.Marshal(end.Offer)
	check(t, err)
	program, err := os.Executable()
	check(t, err)
	command := slices.Concat(before, []string{install(t, program, workerName), string(offer)}, after)
	return worker{xrocetest.Start(t, host.Namespace, command[0], command[1:]...), end}
}

// connect waits for the worker's offer, and moves verified data.
func (w worker) connect(t *testing.T) worker {
	t.Helper()
	w.Await("\n")
	var offer xrocetest.Offer
	if err := json.Unmarshal([]byte(w.Stdout()), &offer); err != nil {
		t.Fatalf("the worker failed: %s", w.Stderr())
	}
	check(t, w.Connect(offer))
	check(t, w.Transfer())
	return w
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
