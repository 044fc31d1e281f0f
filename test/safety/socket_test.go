package safety_test

import (
	"context"
	"encoding/json"
	"io"
	"net"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
)

// A script is the kind of a session, and then a line for each message: its name,
// a colon for a call or an exclamation mark for a notice, and its body.
var scripts = []string{
	`context
open:{"Layout":2}
add segment:{"Segment":1,"Size":2097152}
add segment:{"Segment":63,"Size":-1}
remove segment:1
join:{"Group":"239.1.2.3","QPN":32775}
leave:{"Group":"ff0e::1","QPN":16384}
close:{}
add segment:{"Segment":2,"Size":2097152}`,
	`context
open:{"Layout":2}
resolve:{"Local":"192.0.2.2","Peer":"192.0.2.1"}
resolve:{"Peer":"2001:db8::1"}
resolve:{"Local":"::ffff:192.0.2.2","Peer":"239.0.0.1"}
resolve:{}
suspect!{"Local":"192.0.2.2","Peer":"192.0.2.1"}
forget!{"Local":"192.0.2.2","Peer":"192.0.2.1","Count":9}
open:{"Layout":2}`,
	`resume
resume:{"Slot":1,"Secret":1}`,
	`admin
status:{}
counters:{}
qps:1
mrs:1
detach:{"Force":true}
hand over:"x"
hello:{"Version":1,"Kind":"context"}`,
	`cm
cm resolve:{"Peer":"127.0.0.1"}
cm call:{"Op":1,"ID":1,"Binding":{"Space":262,"Addr":"0.0.0.0:7471","Reuse":true}}
cm call:{"Op":2,"ID":1,"Backlog":5}
cm call:{"Op":1,"ID":3,"Binding":{"Space":273,"Addr":"192.0.2.2:0"}}
cm tell!{"Op":3,"ID":3,"Local":"192.0.2.2","Peer":"192.0.2.2:7471","Offer":{"QPN":16384,"Transport":4,"MTU":1024},"Private":"AAAA"}
cm tell!{"Op":4,"ID":2,"Offer":{"QPN":16385}}
cm call:{"Op":9,"ID":5,"Local":"192.0.2.2","Peer":"192.0.2.1:1","Memo":{}}
cm call:{"Op":8,"ID":1}`,
	"\x00\x00\x00\x1e" + "\x00\x00\x00\x00\x00\x00\x00\x01\x00\x05" + `hello{"Version":1,"Kind":"cm"}` +
		"\x00\x00\x00\x00" + "\x00\x00\x00\x00\x00\x00\x00\x07\x03\x00",
	strings.Repeat("\xff", 14),
}

// FuzzAgentSocket sends a member's script, and its bare bytes too. The agent must
// hang up on both, forget both, and leave another user's connection alone.
func FuzzAgentSocket(f *testing.F) {
	for _, script := range scripts {
		f.Add(script)
	}
	pair := testenv.StartPair(f, testenv.Options{})
	xrocetest.Attach(f, pair.A, agent.Config{})
	a := xrocetest.Attach(f, pair.B, agent.Config{Group: memberGroup, UserMemory: 64 << 20})
	bystander, _ := connect(f, xrocetest.Open(f, pair.A), xrocetest.Open(f, pair.B), patient)
	f.Fuzz(func(t *testing.T, script string) {
		sendBytes(t, pair.B, script)
		kind, messages, _ := strings.Cut(script, "\n")
		if session, err := dialAsMember(pair.B, protocol.Kind(kind)); err == nil {
			sendMessages(session, messages)
			session.Close()
		}
		xrocetest.Eventually(t, "the agent to clean up", func() bool { return len(a.Status().Contexts) == 1 && a.CMStats().IDs == 0 })
		check(t, bystander.count())
	})
}

func sendBytes(t *testing.T, host *testenv.Host, text string) {
	var socket *net.UnixConn
	check(t, becomeMember(host, func() error {
		socket = rig.Must(net.DialUnix("unix", nil, protocol.Address(host.Index)))
		return socket.SetDeadline(time.Now().Add(xrocetest.Patience))
	}))
	defer socket.Close()
	_, _ = socket.Write([]byte(text)) // the agent may hang up at any point
	_ = socket.CloseWrite()
	if _, err := io.Copy(io.Discard, socket); os.IsTimeout(err) {
		t.Fatal("the agent has not hung up")
	}
}

func sendMessages(session *client.Session, messages string) {
	for line := range strings.Lines(messages) {
		i := strings.IndexAny(line, ":!")
		if i < 0 || !json.Valid([]byte(line[i+1:])) {
			continue
		}
		name, body := line[:i], json.RawMessage(line[i+1:])
		if line[i] == '!' {
			ipc.Notice[json.RawMessage](name).Send(session.Conn, body)
			continue
		}
		// A call that takes longer goes on beside the next.
		ctx, cancel := context.WithTimeout(context.Background(), 100*time.Millisecond)
		_, _ = ipc.Method[json.RawMessage, json.RawMessage](name).Call(ctx, session.Conn, body)
		cancel()
	}
}
