package xdp_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

const targetArgument = "serve-as-target"

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == targetArgument {
		fmt.Fprintln(os.Stderr, serveAsTarget(os.Args[2]))
		os.Exit(1)
	}
	m.Run()
}

// serveAsTarget offers device memory and receives to each peer. At SIGUSR1
// it becomes another program, with the same PID.
func serveAsTarget(peersJSON string) error {
	var peers []verbs.Endpoint
	if err := json.Unmarshal([]byte(peersJSON), &peers); err != nil {
		return err
	}
	d := rig.Must(verbs.Open("", verbs.Options{}))
	pd, cq := rig.Must(d.NewPD()), rig.Must(d.NewCQ(64))
	mr := rig.Must(pd.Alloc(8, rig.Rights))
	var offers []xrocetest.Offer
	for _, peer := range peers {
		qp := rig.Must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))
		if err := qp.Connect(peer); err != nil {
			return err
		}
		receive := verbs.RecvWR{Local: mr.Slice(0, 8)}
		rig.Must(qp.PostRecv(receive, receive))
		offers = append(offers, xrocetest.Offer{Endpoint: qp.Endpoint(), Region: mr.Region()})
	}
	replace := make(chan os.Signal, 1)
	signal.Notify(replace, syscall.SIGUSR1)
	fmt.Printf("%s\n", rig.Must(json.Marshal(offers)))
	<-replace
	return syscall.Exec("/bin/sh", []string{"sh", "-c", "echo replaced; exec sleep 60"}, os.Environ())
}

var everyKindOfRequest = []verbs.Op{verbs.Write, verbs.Send, verbs.Read, verbs.FetchAdd}

// target is a process, and a connection to it from each node for each kind of request.
type target struct {
	*xrocetest.Process
	ends   []*rig.End
	offers []xrocetest.Offer
}

func startTarget(c *rig.Case, host *testenv.Host, nodes []*rig.Node, wrapper ...string) (t target) {
	var endpoints []verbs.Endpoint
	for _, node := range nodes {
		for range everyKindOfRequest {
			e := c.NewEnd(node, verbs.QPConfig{})
			t.ends = append(t.ends, e)
			endpoints = append(endpoints, e.Endpoint())
		}
	}
	command := slices.Concat(wrapper, []string{rig.Must(os.Executable()), targetArgument, string(rig.Must(json.Marshal(endpoints)))})
	t.Process = xrocetest.Start(c.T, host.Namespace, command[0], command[1:]...)
	t.Await("\n")
	if err := json.Unmarshal([]byte(t.Stdout()), &t.offers); err != nil {
		c.Fatal(err, t.Stderr())
	}
	for i, e := range t.ends {
		c.Check(e.ConnectWith(t.offers[i].Endpoint, verbs.ConnectOptions{Timeout: 30 * time.Millisecond}))
	}
	return t
}

func requestOfEach(targets []target, want verbs.Status) {
	for _, t := range targets {
		for i, e := range t.ends {
			op := everyKindOfRequest[i%len(everyKindOfRequest)]
			e.Post(verbs.SendWR{Op: op, Local: e.MR.Slice(0, 8), Remote: t.offers[i].Region.At(0)})
		}
	}
	for _, t := range targets {
		for _, e := range t.ends {
			e.Sent(0, want)
		}
	}
}

func TestADeadTargetAnswersNothingWithoutAnAgent(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	host := pair.B
	targetsAgent := xrocetest.Start(t, host.Namespace, xrocetest.Binary(t), "attach", host.Interface, "--mode", "native", "--foreground")
	remote := rig.Attach(t, pair.A, agent.Config{Mode: loader.Native})
	xrocetest.Eventually(t, "the agent", func() bool {
		return host.Do(func() error {
			_, err := client.Ask(host.Interface, protocol.GetStatus)
			return err
		}) == nil
	})
	local := xrocetest.Open(t, host)
	nodes := []*rig.Node{remote, {Device: local, PD: rig.Must(local.NewPD())}}

	(&rig.World{A: remote}).Once(t, "RC", func(c *rig.Case) {
		killed := startTarget(c, host, nodes)
		replaced := startTarget(c, host, nodes)
		contained := startTarget(c, host, nodes, "unshare", "--pid", "--kill-child")
		targets := []target{killed, replaced, contained}
		var containedPID int
		children := rig.Must(os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/children", contained.Pid)))
		rig.Must(fmt.Sscan(string(children), &containedPID))

		// Each Wait only reports the signal.
		c.Check(targetsAgent.Kill())
		_ = targetsAgent.Wait()
		requestOfEach(targets, verbs.Success)

		c.Check(killed.Kill())
		c.Check(replaced.Signal(syscall.SIGUSR1))
		c.Check(syscall.Kill(containedPID, syscall.SIGKILL))
		_ = killed.Wait()
		_ = contained.Wait()
		replaced.Await("replaced")
		requestOfEach(targets, verbs.ErrRetryExceeded)
	})
}
