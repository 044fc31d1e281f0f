// Package programs runs Debian's own RDMA programs, unmodified, under xroce run.
package programs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// prefix holds xroce as a package installs it, where any user can run it.
var prefix, xroce string

func TestMain(m *testing.M) {
	status, err := 1, install()
	if err == nil {
		status = m.Run()
	} else {
		fmt.Fprintln(os.Stderr, err)
	}
	_ = os.RemoveAll(prefix) // it is only temporary
	os.Exit(status)
}

func install() (err error) {
	if prefix, err = os.MkdirTemp("", "xroce-programs"); err != nil {
		return err
	}
	xroce = filepath.Join(prefix, "bin/xroce")
	for _, step := range [][]string{
		{"go", "build", "-buildvcs=false", "-o", xroce, "../../cmd/xroce"},
		{"../../scripts/build-libibverbs", filepath.Join(prefix, "lib/xroce")},
		{"chmod", "-R", "a+rX", prefix},
		{"install", "-d", "-m", "1777", filepath.Join(prefix, "tmp")},
	} {
		if out, err := exec.Command(step[0], step[1:]...).CombinedOutput(); err != nil {
			return fmt.Errorf("%s: %w\n%s", strings.Join(step, " "), err, out)
		}
	}
	if err := os.Setenv("TMPDIR", filepath.Join(prefix, "tmp")); err != nil {
		return err
	}
	return os.Setenv("XROCE_VERBOSE", "1")
}

// compile builds a program from the C files of a folder in testdata, once.
func compile(t *testing.T, compiler, name string, flags ...string) string {
	t.Helper()
	program := filepath.Join(prefix, name)
	if _, err := os.Stat(program); err == nil {
		return program
	}
	sources, _ := filepath.Glob(filepath.Join("testdata", name, "*.c")) // the pattern is valid
	args := append([]string{"-O2", "-Wall", "-Werror", "-D_GNU_SOURCE", "-I../../include", "-o", program}, sources...)
	if out, err := exec.Command(compiler, append(args, flags...)...).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v\n%s", compiler, err, out)
	}
	return program
}

// A node is a host with a device.
type node struct {
	*testenv.Host
	agent *agent.Agent
}

// lab is two nodes on a veth pair.
type lab struct{ client, server node }

func startLab(t *testing.T) lab {
	t.Helper()
	pair := testenv.StartPair(t, testenv.Options{})
	a, b := xrocetest.AttachPair(t, pair)
	return lab{node{pair.A, a}, node{pair.B, b}}
}

// start runs a command, split at spaces, under xroce run.
func (n node) start(t *testing.T, command string) *xrocetest.Process {
	t.Helper()
	return xrocetest.Start(t, n.Namespace, xroce, append([]string{"run", "--"}, strings.Fields(command)...)...)
}

// run returns the output of a command that must succeed.
func (n node) run(t *testing.T, command string) string {
	t.Helper()
	p := n.start(t, command)
	if err := p.Wait(); err != nil {
		t.Fatalf("%s: %v", command, err)
	}
	return p.Stdout()
}

func (n node) count(t *testing.T, counter string) uint64 {
	t.Helper()
	counters, err := n.agent.Counters()
	if err != nil {
		t.Fatal(err)
	}
	return counters[counter]
}

var listeningSocket = regexp.MustCompile(`(?m)^ *\d+: \S+ \S+ 0A `)

// serve starts a server, and waits until it has a port of TCP or of the CM.
func (n node) serve(t *testing.T, command string) *xrocetest.Process {
	t.Helper()
	xrocetest.Eventually(t, "the last case's ports to be freed", func() bool { return n.agent.CMStats().Ports == 0 })
	p := n.start(t, command)
	xrocetest.Eventually(t, "the server to listen", func() bool {
		// The process starts as this program, outside the namespace.
		own, _ := os.Readlink("/proc/self/exe")
		if running, _ := os.Readlink(fmt.Sprintf("/proc/%d/exe", p.Pid)); running == own {
			return false
		}
		var sockets []byte
		for _, table := range []string{"tcp", "tcp6"} {
			text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/net/%s", p.Pid, table)) // its end is noticed below
			sockets = append(sockets, text...)
		}
		// The tables also vanish for a moment while xroce run executes the program.
		var exit unix.Siginfo
		if unix.Waitid(unix.P_PID, p.Pid, &exit, unix.WEXITED|unix.WNOHANG|unix.WNOWAIT, nil) != nil || exit.Signo != 0 {
			t.Fatalf("%s ended before it listened: %v", command, p.Wait())
		}
		return listeningSocket.Match(sockets) || n.agent.CMStats().Ports > 0
	})
	return p
}

// An exchange is a run of a server and its client. In the commands, PORT stands for
// a fresh port and SERVER for the server's address.
type exchange struct {
	server, client string
	// want is a regular expression that the client's output must match.
	want string
	// packets is the least that must cross the link.
	packets uint64
}

// symmetric is an exchange whose client is the same command with the server's address.
func symmetric(command, want string, packets int) exchange {
	return exchange{command, command + " SERVER", want, uint64(packets)}
}

// Each case has its own port, because some servers cannot bind one in TIME_WAIT.
var lastPort = 20000

func (e exchange) fill(server fmt.Stringer) exchange {
	lastPort++
	r := strings.NewReplacer("PORT", strconv.Itoa(lastPort), "SERVER", server.String())
	e.server, e.client = r.Replace(e.server), r.Replace(e.client)
	return e
}

func (e exchange) name() string {
	return strings.NewReplacer(" -p PORT", "", " SERVER", "", "testdata/in-distribution ", "", "/", "-").Replace(e.client)
}

func requireMatch(t *testing.T, want, output string) {
	t.Helper()
	if !regexp.MustCompile("(?m)" + want).MatchString(output) {
		t.Fatalf("nothing matches %q in:\n%s", want, output)
	}
}

// crossing returns a check that at least so many packets have crossed the link since.
func (l lab) crossing(t *testing.T, packets uint64) (check func()) {
	received := func() (n uint64) {
		for _, name := range []string{"rx_packets", "rx_bundled"} {
			n += l.client.count(t, name) + l.server.count(t, name)
		}
		return n
	}
	before := received()
	return func() {
		t.Helper()
		if got := received() - before; got < packets {
			t.Errorf("%d packets crossed the link, want at least %d", got, packets)
		}
	}
}

func (l lab) exchange(t *testing.T, exchanges ...exchange) {
	for _, e := range exchanges {
		t.Run(e.name(), func(t *testing.T) {
			e, check := e.fill(l.server.IPv4), l.crossing(t, e.packets)
			server := l.server.serve(t, e.server)
			client := l.client.start(t, e.client)
			if err := client.Wait(); err != nil {
				t.Fatalf("client: %v\nserver: %s%s", err, server.Stdout(), server.Stderr())
			}
			if err := server.Wait(); err != nil {
				t.Fatalf("server: %v", err)
			}
			requireMatch(t, e.want, client.Stdout())
			check()
		})
	}
}
