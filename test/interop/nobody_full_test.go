//go:build full

package interop

import (
	"encoding/json"
	"fmt"
	"net"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xroce/xroce/test/rig"
)

const (
	nobodyUID     = 65534
	briefVariable = "XROCE_TEST_BRIEF"
)

// A brief is what the test tells the copy of itself that runs as nobody. The puppets'
// listener is that copy's descriptor 3.
type brief struct {
	Interface  string
	IPv4, IPv6 netip.Addr
	Puppets    *puppets
}

func TestTransportFeaturesAsNobody(t *testing.T) {
	if text := os.Getenv(briefVariable); text != "" {
		var b brief
		succeed(t, json.Unmarshal([]byte(text), &b))
		if os.Getuid() != nobodyUID {
			t.Fatal("this is user", os.Getuid())
		}
		b.Puppets.listener = rig.Must(net.FileListener(os.NewFile(3, "listener"))).(*net.TCPListener)
		b.Puppets.features(t, rig.OpenHere(t, b.Interface, b.IPv4, b.IPv6))
		return
	}
	l := startBareLab(t)
	b := brief{l.host.Interface, l.host.IPv4, l.host.IPv6, preparePuppets(t, l)}
	listener := rig.Must(b.Puppets.listener.File())
	defer listener.Close()

	// Only root can reach the folder that go test builds in.
	dir := t.TempDir()
	program := filepath.Join(dir, "interop.test")
	succeed(t, os.WriteFile(program, rig.Must(os.ReadFile(rig.Must(os.Executable()))), 0o755))
	succeed(t, os.Chmod(filepath.Dir(dir), 0o755))

	cmd := l.host.Command(t.Context(), "setpriv", fmt.Sprint("--reuid=", nobodyUID), fmt.Sprint("--regid=", nobodyUID), "--clear-groups",
		program, "-test.v", "-test.run", "^"+t.Name()+"$")
	cmd.Dir, cmd.ExtraFiles = dir, []*os.File{listener}
	cmd.Env = append(cmd.Environ(), briefVariable+"="+string(rig.Must(json.Marshal(b))))
	out, err := cmd.CombinedOutput()
	const directions, variants = 2, 4
	if passed := strings.Count(string(out), "--- PASS: "+t.Name()+"/"); err != nil || passed != len(features)*directions*variants {
		t.Fatalf("%d cases passed: %v\n%s", passed, err, out)
	}
}
