package user

import (
	"testing"

	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/device"
	"github.com/xroce/xroce/verbs"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestWrite(t *testing.T) {
	var mrs [2]*verbs.MR
	var cqs [2]*verbs.CQ
	var qps [2]*verbs.QP
	for i, host := range testenv.StartPair(t, testenv.Options{}).Hosts {
		dev := device.Attach(t, host, device.Options{})
		pd := must(dev.NewPD())
		mrs[i], cqs[i] = must(pd.Alloc(5, verbs.LocalWrite|verbs.RemoteWrite)), must(dev.NewCQ(1))
		qps[i] = must(pd.NewQP(verbs.QPConfig{SendCQ: cqs[i], RecvCQ: cqs[i]}))
	}
	must(0, qps[0].Connect(qps[1].Endpoint()))
	must(0, qps[1].Connect(qps[0].Endpoint()))

	must(qps[0].PostSend(verbs.SendWR{Op: verbs.Write, Inline: []byte("hello"), Remote: mrs[1].Region().At(0)}))
	var done [1]verbs.Completion
	must(cqs[0].Wait(t.Context(), done[:]))
	if got := string(mrs[1].Bytes()); got != "hello" || done[0].Err() != nil {
		t.Errorf("the peer has %q, after %v", got, done[0].Status)
	}
}
