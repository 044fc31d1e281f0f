package transport_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

const (
	targetArgument = "serve-as-target"
	targetSize     = 1 << 20
)

func TestMain(m *testing.M) {
	if len(os.Args) == 3 && os.Args[1] == targetArgument {
		if err := serveAsTarget(os.Args[2]); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(1)
		}
		return
	}
	m.Run()
}

type offer struct {
	Endpoint                verbs.Endpoint
	Data, Counter, Ordinary verbs.Region
}

// serveAsTarget offers device memory, sleeps until SIGUSR1, and checks what is there.
func serveAsTarget(peerJSON string) error {
	var peer verbs.Endpoint
	if err := json.Unmarshal([]byte(peerJSON), &peer); err != nil {
		return err
	}
	d := rig.Must(verbs.Open("", verbs.Options{}))
	defer d.Close()
	pd, cq := rig.Must(d.NewPD()), rig.Must(d.NewCQ(1))
	data, counter := rig.Must(pd.Alloc(targetSize, rig.Rights)), rig.Must(pd.Alloc(8, rig.Rights))
	ordinary := rig.Must(pd.Register(make([]byte, 8), rig.Rights))
	qp := rig.Must(pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq}))
	if err := qp.Connect(peer); err != nil {
		return err
	}
	wake := make(chan os.Signal, 1)
	signal.Notify(wake, syscall.SIGUSR1)
	fmt.Printf("%s\n", rig.Must(json.Marshal(offer{qp.Endpoint(), data.Region(), counter.Region(), ordinary.Region()})))
	<-wake
	return pattern.Seed(1).Check(data.Bytes())
}

func everyThreadIsStopped(pid int) bool {
	threads := rig.Must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*/status", pid)))
	for _, thread := range threads {
		if status, _ := os.ReadFile(thread); !strings.Contains(string(status), "State:\tT") {
			return false
		}
	}
	return len(threads) > 0
}

func TestStoppedTarget(t *testing.T) {
	w := rig.VethHooked(t)
	for _, name := range []string{"standard wire", "extensions", "after ordinary memory", "behind a firewall"} {
		w.Once(t, name, func(c *rig.Case) {
			standard := name == "standard wire"
			if name == "behind a firewall" {
				xrocetest.Run(c.T, c.B.Host.Namespace, "nft", "add table inet open")
			}
			c.Size = 2 * targetSize
			a := c.NewEnd(c.A, verbs.QPConfig{Standard: standard})
			target := xrocetest.Start(c.T, c.B.Host.Namespace, rig.Must(os.Executable()), targetArgument, string(rig.Must(json.Marshal(a.Endpoint()))))
			target.Await("\n")
			var o offer
			if err := json.Unmarshal([]byte(target.Stdout()), &o); err != nil {
				c.Fatal(err, target.Stderr())
			}
			c.Check(a.Connect(o.Endpoint))
			if name == "after ordinary memory" { // The tc hook then steers the QP's trains to the process.
				a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, 8), Remote: o.Ordinary.At(0)})
				c.Await("the hook to answer again", func() bool {
					a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, 8), Remote: o.Data.At(0)})
					return c.Counted(c.B, "placed_in_xdp") > 0
				})
			}
			c.Check(target.Signal(syscall.SIGSTOP))
			c.Await("the target to stop", func() bool { return everyThreadIsStopped(target.Pid) })

			pattern.Seed(1).Fill(a.Bytes(0, targetSize))
			a.Do(verbs.SendWR{Op: verbs.Write, Local: a.MR.Slice(0, targetSize), Remote: o.Data.At(0)})
			for i := range uint64(2) {
				a.Do(verbs.SendWR{Op: verbs.FetchAdd, Local: a.MR.Slice(targetSize, 8), Remote: o.Counter.At(0), Operand: 7})
				if got := word(a, targetSize); got != 7*i {
					c.Errorf("atomic %d returned %d", i, got)
				}
			}
			a.Do(verbs.SendWR{Op: verbs.Read, Local: a.MR.Slice(targetSize, 64), Remote: o.Data.At(0)})
			c.Holds(a.Bytes(targetSize, 64), 1)
			if placed := c.Counted(c.B, "placed_in_xdp"); placed < targetSize/4096+3 || !everyThreadIsStopped(target.Pid) {
				c.Errorf("XDP placed %d packets, or the target has run", placed)
			}

			c.Check(target.Signal(syscall.SIGCONT))
			c.Check(target.Signal(syscall.SIGUSR1))
			c.Check(target.Wait())
		})
	}
}
