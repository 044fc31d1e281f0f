//go:build full

package programs

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// inDistribution goes before a command that is to come from the tree of useDistribution.
const inDistribution = "testdata/in-distribution "

// useDistribution chooses one of the trees of scripts/prepare-distributions.
func useDistribution(t *testing.T, name string) (tree string) {
	t.Helper()
	cache, err := os.UserCacheDir()
	if err != nil {
		t.Fatal(err)
	}
	tree = filepath.Join(cmp.Or(os.Getenv("XROCE_DISTRIBUTIONS"), filepath.Join(cache, "xroce/distributions")), name)
	if _, err := os.Stat(filepath.Join(tree, "ready")); err != nil {
		t.Fatalf("%v; run scripts/prepare-distributions, as make test-full does", err)
	}
	t.Setenv("DISTRIBUTION", tree)
	return tree
}

func (l lab) exchangeInDistribution(t *testing.T, exchanges ...exchange) {
	for _, e := range exchanges {
		e.server, e.client = inDistribution+e.server, inDistribution+e.client
		l.exchange(t, e)
	}
}

// testDistribution runs what every distribution has.
func testDistribution(t *testing.T, l lab, tree, ucxFlags string) {
	t.Run("symbols", func(t *testing.T) {
		var listing string
		for _, name := range []string{"libibverbs.so.1", "librdmacm.so.1"} {
			paths, _ := filepath.Glob(filepath.Join(tree, "usr/lib/*", name)) // the pattern is valid
			listing += exportsOf(t, append(paths, filepath.Join(tree, "lib", name))[0])
		}
		requireImports(t, listing)
	})
	t.Run("ibv_devinfo", func(t *testing.T) {
		l.client.requireDeviceInfo(t, l.client.run(t, inDistribution+"ibv_devinfo -v"))
	})
	t.Run("fi_info", func(t *testing.T) {
		requireMatch(t, `(?s)domain: xroce_xr0\n[^:]*version: \S+\s+type: FI_EP_MSG`, l.client.run(t, inDistribution+"fi_info -p verbs"))
	})
	t.Run("ucx_info", func(t *testing.T) {
		out := l.client.run(t, inDistribution+"ucx_info -d")
		requireMatch(t, `Transport: rc_verbs\n.*Device: xroce_xr0:1`, out)
		if strings.Contains(out, "UCX  ERROR") {
			t.Error(out)
		}
	})
	l.exchangeInDistribution(t, ucxExchanges(ucxFlags)...)
	l.exchangeInDistribution(t, symmetric(fmt.Sprint("ibv_rc_pingpong -p PORT -g 0 -c -N -n ", rounds), fmt.Sprint("^", rounds, " iters in"), rounds))
	t.Run("Open MPI", func(t *testing.T) {
		// Open MPI 4 and 5 have one ABI, so the program needs no compiler in the tree.
		out := runCollectives(t, 4, inDistribution+"mpirun --prtemca plm_ssh_agent", "env LD_LIBRARY_PATH="+filepath.Join(tree, "lib"))
		requireMatch(t, `^Open MPI v5\.`, out)
	})
}

func TestDebian13(t *testing.T) {
	l := startLab(t)
	testDistribution(t, l, useDistribution(t, "debian-13"), "-P 0") // or it would look for its peer in MPI
	requireMatch(t, `^13\.`, l.client.run(t, inDistribution+"cat /etc/debian_version"))
	for _, tool := range perftestTools {
		l.exchangeInDistribution(t, perftest(tool, fmt.Sprint("-n ", rounds), `\d+`))
	}
	l.exchangeInDistribution(t, perftest("write_bw", fmt.Sprint("-R -n ", rounds), "65536"))
}

// conda-forge has no perftest, so this machine's runs on its rdma-core and providers.
func TestCondaForge(t *testing.T) {
	l, tree := startLab(t), useDistribution(t, "conda-forge")
	testDistribution(t, l, tree, "")
	t.Setenv("LD_LIBRARY_PATH", filepath.Join(tree, "lib"))
	requireMatch(t, `conda-forge/lib/libmlx5`, l.client.run(t, "ldd /usr/bin/ib_write_bw"))
	l.exchange(t, perftest("write_bw", fmt.Sprint("-n ", rounds), "65536"), perftest("send_lat", fmt.Sprint("-R -n ", rounds), "2"))
}
