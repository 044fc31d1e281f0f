package cm_test

import (
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func TestConnectionsOutliveTheAgent(t *testing.T) {
	pair := testenv.StartPair(t, testenv.Options{})
	doomed := xrocetest.Start(t, pair.B.Namespace, xrocetest.Binary(t), "attach", "--foreground", pair.B.Interface)
	xrocetest.Eventually(t, "the agent to serve", func() bool {
		return pair.B.Do(func() error {
			_, err := client.Ask(pair.B.Interface, protocol.GetStatus)
			return err
		}) == nil
	})
	a, b := openSide(t, pair.A, xrocetest.Attach(t, pair.A, agent.Config{})), openSide(t, pair.B, nil)
	l := must(b.Listen(":7471"))(t)
	var active, passive [3]*cm.Conn
	for i := range active {
		active[i], passive[i] = connect(t, a, b, l, b.at(7471).String(), cm.Options{}, cm.Options{})
	}
	channel := newChannel(t)
	halfway := b.resolve(t, channel, verbs.RC, a.at(must(a.Listen(":0"))(t).Addr().Port()))
	check(t, halfway.SetQP(b.newQP(t, verbs.RC)))
	check(t, halfway.Connect(nil))

	check(t, doomed.Kill())
	_ = doomed.Wait() // it reports the signal
	wantError(t, expect(t, channel, cm.EventConnectError).Err, syscall.ECONNABORTED)
	exchange(t, a, b, active[0].QP())
	check(t, passive[0].Close())

	xrocetest.Attach(t, pair.B, agent.Config{})
	awaitEnd(t, active[0])
	exchange(t, a, b, active[1].QP())
	check(t, passive[1].Close())
	awaitEnd(t, active[1])
	check(t, active[2].Close())
	awaitEnd(t, passive[2])
	xrocetest.Eventually(t, "the program to find the new agent", func() bool {
		_, err := b.DeviceFor(patiently(t), a.at(1).String())
		return err == nil
	})
	connect(t, a, b, l, b.at(7471).String(), cm.Options{}, cm.Options{})
}
