//go:build full

package programs

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

// startCluster returns nodes on a bridge.
func startCluster(t *testing.T, size int) (nodes []node) {
	t.Helper()
	for _, host := range testenv.StartBridge(t, size, testenv.Options{}).Hosts {
		nodes = append(nodes, node{host, xrocetest.Attach(t, host, xrocetest.Config(t, host))})
	}
	return nodes
}

// requireReceived checks that each node's device took in at least so many bytes.
func requireReceived(t *testing.T, bytes uint64, nodes ...node) {
	t.Helper()
	for _, n := range nodes {
		if got := n.count(t, "rx_bytes"); got < bytes {
			t.Errorf("the device of %s received %d bytes, want at least %d", n.IPv4, got, bytes)
		}
	}
}

// runCollectives runs four ranks with neither TCP nor shared memory. The launcher ends
// with its option for a remote shell, and the wrapper goes before each rank.
func runCollectives(t *testing.T, hosts int, launcher, wrapper string) string {
	t.Helper()
	const ranks = 4
	nodes, namespaces := startCluster(t, hosts), t.TempDir()
	var slots []string
	for _, n := range nodes {
		slots = append(slots, fmt.Sprint(n.IPv4, ":", ranks/hosts))
		if err := os.Symlink(n.Path(), filepath.Join(namespaces, n.IPv4.String())); err != nil {
			t.Fatal(err)
		}
	}
	t.Setenv("HOSTS", namespaces)
	remoteShell, err := filepath.Abs("testdata/enter-host")
	if err != nil {
		t.Fatal(err)
	}
	out := nodes[0].run(t, fmt.Sprintf("%s %s --allow-run-as-root --oversubscribe --bind-to none -np %d --host %s"+
		" --mca mpi_yield_when_idle 1 --mca btl self --mca coll ^han,sm,ucc --mca pml ucx --mca pml_ucx_devices any --mca pml_ucx_tls any"+
		" -x UCX_TLS=rc_verbs,ud_verbs,self %s %s run -- %s",
		launcher, remoteShell, ranks, strings.Join(slots, ","), wrapper, xroce, compile(t, "mpicc", "collectives")))
	requireMatch(t, fmt.Sprintf("^%d ranks on %d hosts, 0 wrong$", ranks, hosts), out)
	requireReceived(t, 4<<20, nodes...)
	return out
}

func TestOpenMPI(t *testing.T) { runCollectives(t, 2, "mpirun --mca plm_rsh_agent", "") }

func TestGloo(t *testing.T) {
	program, meeting := filepath.Join(t.TempDir(), "gloo"), t.TempDir()
	output(t, "c++", "-O1", "-o", program, "testdata/gloo/main.cc", "-lgloo", "-pthread")
	nodes := startCluster(t, 4)
	var ranks []*xrocetest.Process
	for rank, n := range nodes {
		ranks = append(ranks, n.start(t, fmt.Sprintf("%s %d %d %s", program, rank, len(nodes), meeting)))
	}
	for _, p := range ranks {
		if err := p.Wait(); err != nil {
			t.Fatal(err)
		}
		requireMatch(t, "^0 wrong$", p.Stdout())
	}
	requireReceived(t, 10<<20, nodes...)
}
