// Package device attaches xroce to the hosts of a test network, inside the test's own
// process. So another module's tests need no xroce binary:
//
//	pair := testenv.StartPair(t, testenv.Options{})
//	a, b := device.Attach(t, pair.A, device.Options{}), device.Attach(t, pair.B, device.Options{})
//
// It is apart from testenv because the tests of what it imports use that.
package device

import (
	"cmp"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// Options are those of `xroce attach`. The zero value is its defaults.
type Options struct {
	// Mode and Congestion take the values of --mode and --cc.
	Mode, Congestion string
}

// Attach does what `xroce attach` does for the host's interface, until the test ends, and
// returns a context on it. Open gives more, and so does verbs.Open in a Command of the host.
func Attach(tb testing.TB, host *testenv.Host, options Options) *verbs.Device {
	tb.Helper()
	mode, err := loader.ParseMode(cmp.Or(options.Mode, loader.Auto.String()))
	if err != nil {
		tb.Fatal(err)
	}
	keep(tb, host, func() (*agent.Agent, error) {
		return agent.Start(agent.Config{Interface: host.Interface, Mode: mode, Congestion: options.Congestion})
	})
	return Open(tb, host)
}

// Open returns a context on the host's interface, which lasts until the test ends.
func Open(tb testing.TB, host *testenv.Host) *verbs.Device {
	tb.Helper()
	return keep(tb, host, func() (*verbs.Device, error) { return verbs.Open(host.Interface, verbs.Options{}) })
}

// keep makes something in the host's namespace, and closes it when the test ends.
func keep[T interface{ Close() error }](tb testing.TB, host *testenv.Host, open func() (T, error)) (made T) {
	tb.Helper()
	err := host.Do(func() (err error) {
		made, err = open()
		return err
	})
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() {
		if err := made.Close(); err != nil {
			tb.Error(err)
		}
	})
	return made
}
