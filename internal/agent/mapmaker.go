package agent

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// The kernel charges a map to the cgroup of whoever creates it, and only a whole
// process can change its cgroup. So the agent runs its own executable again under
// the name mapMakerName. That process joins a program's cgroup, makes the maps,
// sends them back and exits.
const (
	mapMakerName = "xroce-make-maps"
	// Its descriptors: a socket to the agent, and the cgroup.procs to join.
	mapMakerSocket, mapMakerCgroup = 3, 4

	makeMaps ipc.Method[[]loader.MapRequest, mapsMade] = "make maps"
)

type mapsMade struct {
	// JoinFailure says why the maps were made in the agent's cgroup instead. Under
	// cgroup v2, it is the write to cgroup.procs that is refused, not the open.
	JoinFailure string
}

var mapMakerLimits = ipc.Limits{Bytes: 8 << 10, Files: maps.FileCount}

// An agent can run in any program, so this cannot be left to a main function.
func init() {
	if len(os.Args) == 0 || os.Args[0] != mapMakerName {
		return
	}
	if err := runMapMaker(); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", mapMakerName, err)
		unix.Exit(1)
	}
	unix.Exit(0) // unlike os.Exit, without the race detector's delay
}

func runMapMaker() error {
	socket, err := net.FileConn(os.NewFile(mapMakerSocket, "agent"))
	if err != nil {
		return err
	}
	create, err := loader.NewMapMaker() // before joining, so that the program does not pay for it
	if err != nil {
		return err
	}
	// Should the program fill its cgroup meanwhile, this process is the one to go.
	_ = os.WriteFile("/proc/self/oom_score_adj", []byte("1000"), 0)
	conn := ipc.New(socket.(*net.UnixConn), mapMakerLimits)
	makeMaps.HandleWithFiles(conn, func(_ context.Context, requests []loader.MapRequest) (mapsMade, []*os.File, error) {
		var made mapsMade
		if _, err := unix.Write(mapMakerCgroup, []byte("0")); err != nil { // 0 is the writer
			made.JoinFailure = err.Error()
		}
		files, err := create(requests)
		return made, files, err
	})
	conn.Run()
	return nil
}

// makeMapsIn makes maps at the cost of the cgroup whose cgroup.procs is given.
// If that cannot be joined, it tells notJoined, and this process's cgroup pays.
func makeMapsIn(ctx context.Context, procs *os.File, requests []loader.MapRequest, notJoined func(error)) ([]*os.File, error) {
	near, far, err := ipc.Pair()
	if err != nil {
		return nil, err
	}
	conn := ipc.New(near, mapMakerLimits)
	go conn.Run()
	defer func() {
		conn.Close()
		<-conn.Done()
	}()
	maker, err := startMapMaker(far, procs)
	if err != nil {
		return nil, fmt.Errorf("start a process in the program's cgroup: %w", err)
	}
	defer func() {
		// Asking it to exit would not do, since the cgroup's owner can freeze it.
		_ = maker.Process.Kill()
		_ = maker.Wait()
	}()
	made, files, err := makeMaps.CallForFiles(ctx, conn, requests)
	if errors.Is(err, ipc.ErrClosed) {
		return nil, ipc.NoMemory("the process that allocates in the program's cgroup has died; check the cgroup's limits on memory and tasks")
	}
	if made.JoinFailure != "" {
		notJoined(errors.New(made.JoinFailure))
	}
	return files, err
}

// startMapMaker takes the socket.
func startMapMaker(socket *net.UnixConn, procs *os.File) (*exec.Cmd, error) {
	defer socket.Close()
	file, err := socket.File()
	if err != nil {
		return nil, err
	}
	defer file.Close()
	maker := &exec.Cmd{Path: "/proc/self/exe", Args: []string{mapMakerName}, Stderr: os.Stderr, ExtraFiles: []*os.File{file, procs}}
	return maker, maker.Start()
}
