package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"time"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/testenv"
)

// network is what a trial runs on.
type network int

const (
	// native is the lab's veth pair with native XDP on both ends, byDefault that pair
	// with xroce in its default mode, and bare that pair with nothing attached.
	native network = iota
	byDefault
	// oneDevice is byDefault with both ends of a trial on the server's host.
	oneDevice
	bare
	// softRoCE is the guest's other pair, with an rxe device on each end.
	softRoCE
)

// modes has what each network of the lab is attached in.
var modes = map[network]string{native: "native", byDefault: "auto", oneDevice: "auto"}

// labels tells the names of trials apart.
var labels = map[network]string{native: ", native XDP", byDefault: ", attached", oneDevice: ", one device"}

// A lab is the network of one section. Clients run on A, and servers on B.
type lab struct {
	*testenv.Pair
	// programs is the folder of the benchmark's own programs.
	xroce, programs string
	duration        time.Duration
	// slowdown is about how many times slower than hardware the machine is.
	slowdown int
	// mode is empty while nothing is attached.
	mode string
	// links reaches A's interfaces.
	links *netlink.Handle
}

func newLab(o options, mtu int) (_ *lab, err error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	l := &lab{xroce: o.xroce, programs: filepath.Dir(self), duration: o.duration, slowdown: 1}
	if o.guestResults != "" {
		l.slowdown = guestSlowdown
	}
	if l.Pair, err = testenv.NewPair(testenv.Options{MTU: mtu}); err != nil {
		return nil, err
	}
	err = l.A.Do(func() (err error) {
		l.links, err = netlink.NewHandle(unix.NETLINK_ROUTE)
		return err
	})
	if err != nil {
		return nil, errors.Join(err, l.Close())
	}
	return l, nil
}

func (l *lab) close() {
	l.links.Close()
	l.Close()
}

// withStepTimeout bounds one step of a trial.
func (l *lab) withStepTimeout(ctx context.Context) (context.Context, context.CancelFunc) {
	return context.WithTimeout(ctx, 20*time.Second+time.Duration(l.slowdown)*time.Second+10*l.duration)
}

func (l *lab) setMode(ctx context.Context, mode string) error {
	if l.mode == mode {
		return nil
	}
	var steps []string
	if l.mode != "" {
		steps = append(steps, "detach")
	}
	if mode != "" {
		steps = append(steps, "attach --mode "+mode)
	}
	for _, step := range steps {
		for _, host := range l.Hosts {
			if _, err := output(host.Command(ctx, l.xroce, words("%s %s", step, host.Interface)...)); err != nil {
				return err
			}
		}
	}
	l.mode = mode
	return nil
}

// link returns the state of the client's interface.
func (l *lab) link(n network) (*netlink.LinkAttrs, error) {
	byName, name := l.links.LinkByName, l.A.Interface
	if n == softRoCE {
		byName, name = netlink.LinkByName, softRoCEInterface
	}
	link, err := byName(name)
	if err != nil {
		return nil, err
	}
	return link.Attrs(), nil
}

// measure runs a trial once, and requires that its payload crossed the link.
func (l *lab) measure(ctx context.Context, t trial) (sample report.Sample, err error) {
	if t.network != softRoCE {
		if err := l.setMode(ctx, modes[t.network]); err != nil {
			return sample, err
		}
	}
	link, err := l.link(t.network)
	if err != nil {
		return sample, err
	}
	if hasXDP := link.Xdp != nil && link.Xdp.Attached; hasXDP != (t.network == native) {
		return sample, fmt.Errorf("whether %s has an XDP program is %v, which is wrong for this case", link.Name, hasXDP)
	}
	ctx, cancel := l.withStepTimeout(ctx)
	defer cancel()
	if t.pace != nil {
		if err := t.pace(ctx, l); err != nil {
			return sample, err
		}
	}
	if t.unmetered || t.network == oneDevice {
		return t.run(ctx, l)
	}
	if sample, err = l.meter(ctx, t); err != nil {
		return sample, err
	}
	if payload := sample.Messages * uint64(sample.Size); payload == 0 || sample.LinkBytes < payload {
		return sample, fmt.Errorf("it reports %d bytes of payload, and %d crossed the link", payload, sample.LinkBytes)
	}
	return sample, nil
}

// describeRun says where and how figures are taken.
func describeRun(ctx context.Context, o options) (string, error) {
	if _, err := os.Stat(o.xroce); err != nil {
		return "", fmt.Errorf("%w; run make build", err)
	}
	packages, err := output(exec.CommandContext(ctx, "dpkg-query", "-Wf", ", ${Package} ${source:Upstream-Version}",
		"ucx-utils", "iperf3", "perftest"))
	if err != nil {
		return "", fmt.Errorf("%w; make bench installs the peers", err)
	}
	proc, err := procfs.NewDefaultFS()
	if err != nil {
		return "", err
	}
	cpus, err := proc.CPUInfo()
	if err != nil {
		return "", err
	}
	machine := fmt.Sprintf("%d CPUs, %s", runtime.NumCPU(), cpus[0].ModelName)
	if o.guestResults != "" {
		machine = fmt.Sprintf("the guest, with %d emulated CPUs", runtime.NumCPU())
	}
	release, err := os.ReadFile("/proc/sys/kernel/osrelease")
	return fmt.Sprintf("%s: %s; Linux %s%s. Rounds: %d, of %g s a case.", time.Now().UTC().Format(time.DateOnly),
		machine, strings.TrimSpace(string(release)), packages, o.rounds, o.duration.Seconds()), err
}

func shellWords(words ...string) string {
	quoted := make([]string, len(words))
	for i, word := range words {
		if quoted[i] = word; word == "" || strings.ContainsAny(word, " \t\n'\"\\$`|&;<>()[]{}*?#~!^") {
			quoted[i] = "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
		}
	}
	return strings.Join(quoted, " ")
}
