package agent_test

import (
	"errors"
	"fmt"
	"net"
	"testing"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link/udp"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/testenv"
)

// openMaps asks for a context, and returns the kernel's own figure for its maps, with
// what its socket may hold.
func openMaps(t *testing.T, host *testenv.Host) (bytes int, err error) {
	var session *client.Session
	xrocetest.Do(t, host.Namespace, func() (err error) {
		session, err = client.Dial("", protocol.ContextSession)
		return err
	})
	t.Cleanup(session.Close)
	_, files, err := protocol.OpenContext.CallForFiles(t.Context(), session.Conn, protocol.OpenRequest{Layout: maps.LayoutVersion})
	if err != nil {
		return 0, err
	}
	defer ipc.CloseFiles(files)
	for _, file := range files[protocol.HookedFiles:] {
		fd, err := unix.Dup(int(file.Fd()))
		check(t, err)
		m, err := ebpf.NewMapFromFD(fd)
		check(t, err)
		info, err := m.Info()
		check(t, errors.Join(err, m.Close()))
		locked, _ := info.Memlock()
		bytes += int(locked)
	}
	return bytes + udp.SteeredBuffer, nil
}

func TestUserMemoryBoundsWhatTheKernelHolds(t *testing.T) {
	const limit = 256 << 20
	pair, _ := attached(t, agent.Config{UserMemory: limit})
	contexts, held := 0, 0
	for ; ; contexts++ {
		bytes, err := openMaps(t, pair.A)
		if err != nil {
			wantNoMemory(t, err, "--user-memory")
			break
		}
		held += bytes
	}
	report := fmt.Sprintf("%d contexts hold %d MiB under a limit of %d", contexts, held>>20, limit>>20)
	if held > limit || held < limit*3/4 {
		t.Fatal(report)
	}
	t.Log(report)
}

func TestConnectionPastTheLimitIsToldWhy(t *testing.T) {
	pair, _ := attached(t, agent.Config{})
	xrocetest.Do(t, pair.A.Namespace, func() error {
		for range 4096 {
			socket, err := net.DialUnix("unix", nil, protocol.Address(pair.A.Index))
			check(t, err)
			defer socket.Close()
		}
		_, err := client.Dial(pair.A.Interface, protocol.AdminSession)
		wantNoMemory(t, err, "4096 connections")
		return nil
	})
}

// Each request can take seconds, and detaching waits for a context to close.
func TestClosingDropsRequestsThatStillWait(t *testing.T) {
	pair, _ := attached(t, agent.Config{UserMemory: 8 << 30})
	c := open(t, pair.A)
	const requests = 60
	results := make(chan error, requests)
	for i := range requests {
		go func() {
			file, err := c.AddSegment(maps.Segment(1+i), 64<<20)
			if err == nil {
				err = file.Close()
			}
			results <- err
		}()
	}
	check(t, <-results)
	check(t, c.close())
	served := 1
	for range requests - 1 {
		if <-results == nil {
			served++
		}
	}
	if served == requests {
		t.Errorf("all %d requests were served", served)
	}
}
