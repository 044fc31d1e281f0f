//go:build full

package programs

import (
	"context"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

// onBareHosts runs a test on one host, and then on two that a bridge joins.
func onBareHosts(t *testing.T, test func(t *testing.T, hosts []bareHost)) {
	for size, name := range []string{"one host", "bridge"} {
		t.Run(name, func(t *testing.T) {
			var hosts []bareHost
			for _, host := range testenv.StartBridge(t, size+1, testenv.Options{}).Hosts {
				hosts = append(hosts, bareHost{host})
			}
			test(t, hosts)
		})
	}
}

func TestToolsAsNobody(t *testing.T) {
	count := fmt.Sprint("-n ", rounds)
	exchanges := []exchange{
		{server: "rping -s -V -C 20 -p PORT", client: "rping -c -V -v -C 20 -p PORT -a SERVER", want: "rdma-ping-19: "},
		perftest("write_bw", count+" -R", "65536"),
		symmetric("ibv_xsrq_pingpong -p PORT -g 0 "+count, "^success", 0),
	}
	for _, tool := range perftestTools {
		exchanges = append(exchanges, perftest(tool, count, `\d+`))
	}
	for _, service := range []string{"rc", "uc", "ud", "srq"} {
		exchanges = append(exchanges, symmetric(fmt.Sprintf("ibv_%s_pingpong -p PORT -g 0 -c -e %s", service, count), fmt.Sprint("^", rounds, " iters in"), 0))
	}
	for _, flags := range []string{"-t tag_lat", "-t tag_bw -s 300000"} {
		const command = "env UCX_TLS=rc_verbs,ud_verbs ucx_perftest -p PORT"
		exchanges = append(exchanges, exchange{server: command, client: fmt.Sprintf("%s SERVER -w 5 %s %s", command, count, flags), want: fmt.Sprint(`^Final: +`, rounds, ` `)})
	}
	onBareHosts(t, func(t *testing.T, hosts []bareHost) { exchangeAsNobody(t, hosts[0], hosts[len(hosts)-1], exchanges...) })
}

// Each client is tried until its server listens.
func TestNobodyWithSoftRoCE(t *testing.T) {
	bridge := testenv.StartBridge(t, 1, testenv.Options{})
	h, g := bareHost{bridge.Hosts[0]}, guest.Boot(t, guest.Options{Bridge: bridge})
	index := regexp.MustCompile(`GID\[ *(\d+)\]:\s+` + h.IPv6.String()).FindStringSubmatch(h.run(t, "ibv_devinfo -v -d xroce_xr0"))
	if index == nil {
		t.Fatal("no GID has the IPv6 address")
	}
	for _, gid := range []struct {
		family, ours, theirs string
		here, there          netip.Addr
	}{{"IPv4", " -x 0", " -x $GID4", h.IPv4, g.IPv4}, {"IPv6", " -x " + index[1], " -x $GID6", h.IPv6, g.IPv6}} {
		for _, tool := range []string{"send_bw", "write_bw", "read_bw", "atomic_bw", "rping"} {
			e := perftest(tool, "-u 18 -n 20", `\d+`)
			out, in := e.fill(g.IPv4), e.fill(h.IPv4) // perftest's own handshake
			out.server, out.client, in.server, in.client = out.server+gid.theirs, out.client+gid.ours, in.server+gid.ours, in.client+gid.theirs
			if tool == "rping" {
				e = exchange{server: "rping -s -V -C 20 -p PORT -a SERVER", client: "rping -c -V -v -C 20 -p PORT -a SERVER", want: "rdma-ping-19: "}
				out, in = e.fill(gid.there), e.fill(gid.here)
			}
			t.Run(tool+","+gid.family, func(t *testing.T) {
				ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
				defer cancel()
				theirServer := rig.Must(g.Start(out.server))
				defer theirServer.Kill()
				var client *xrocetest.Process
				xrocetest.Eventually(t, "the client to succeed", func() bool {
					client = h.start(t, out.client)
					return client.Wait() == nil
				})
				requireMatch(t, e.want, client.Stdout())
				rig.Must(theirServer.Wait(ctx))

				ourServer := h.start(t, in.server)
				requireMatch(t, e.want, rig.Must(g.Run(ctx, "until "+in.client+"; do sleep 0.1; done")).Stdout)
				if err := ourServer.Wait(); err != nil {
					t.Fatal(err)
				}
			})
		}
	}
}

func TestOpenMPIAsNobody(t *testing.T) {
	const ranks = 4
	program, remoteShell := compile(t, "mpicc", "collectives"), filepath.Join(prefix, "enter-host")
	// Unlike testdata/enter-host, it mounts no /sys, which mount(8) leaves to root.
	const enterHost = `#!/bin/sh
address=$1
shift
exec nsenter --net="$HOSTS/$address" unshare --uts sh -c "hostname remote && $*"
`
	if err := os.WriteFile(remoteShell, []byte(enterHost), 0o755); err != nil {
		t.Fatal(err)
	}
	onBareHosts(t, func(t *testing.T, hosts []bareHost) {
		namespaces := filepath.Join(prefix, fmt.Sprint("hosts", len(hosts)))
		output(t, "install", "-d", namespaces)
		var slots []string
		for _, h := range hosts {
			slots = append(slots, fmt.Sprint(h.IPv4, ":", ranks/len(hosts)))
			if err := os.Symlink(h.Path(), filepath.Join(namespaces, h.IPv4.String())); err != nil {
				t.Fatal(err)
			}
		}
		t.Setenv("HOSTS", namespaces)
		t.Setenv("HOME", os.TempDir())
		t.Chdir(prefix)
		// Only what stands in for ssh has capabilities, to enter the other host.
		const toEnter = "+sys_admin,+sys_ptrace,+dac_read_search"
		command := fmt.Sprintf("--inh-caps=%[1]s --ambient-caps=%[1]s mpirun --mca plm_rsh_agent %s --oversubscribe --bind-to none -np %d --host %s"+
			" --mca mpi_yield_when_idle 1 --mca btl self --mca coll ^han,sm,ucc --mca pml ucx --mca pml_ucx_devices any --mca pml_ucx_tls any"+
			" -x UCX_TLS=rc_verbs,ud_verbs,self setpriv --inh-caps=-all --ambient-caps=-all %s run -- %s",
			toEnter, remoteShell, ranks, strings.Join(slots, ","), xroce, program)
		out := xrocetest.Run(t, hosts[0].Namespace, "setpriv", slices.Concat(asNobody, strings.Fields(command))...)
		requireMatch(t, fmt.Sprintf("^%d ranks on %d hosts, 0 wrong$", ranks, len(hosts)), out)
	})
}
