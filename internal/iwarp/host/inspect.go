package host

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/iwarp"
	"github.com/xroce/xroce/internal/rdma"
)

// No agent knows of iWARP contexts. So each has an abstract socket, named after its
// interface, on which it gives its own user and root a report.
const socketPrefix = "@xroce/iwarp/"

var socketName = regexp.MustCompile(socketPrefix + `([0-9]+)/[0-9a-f]{16}\b`)

const (
	// answerTime is how long either end waits for the other, which may be stopped.
	answerTime = 2 * time.Second
	maxReport  = 16 << 20
)

// Context is a program's open device.
type Context struct {
	// Index is that of the interface.
	Index int    `json:"-"`
	PID   int    `json:"-"`
	UID   uint32 `json:"-"`
	// Silent is set if the process did not answer. The rest is only as true as the process.
	Silent  bool `json:"-"`
	Command string
	iwarp.Report
}

func (d *device) listen() (err error) {
	name := fmt.Sprintf("%s%d/%08x%08x", socketPrefix, d.index, rdma.Random(), rdma.Random())
	if d.listener, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name}); err != nil {
		return fmt.Errorf("listen for xroce status: %w", err)
	}
	d.answering.Go(func() {
		for {
			conn, err := d.listener.AcceptUnix()
			switch {
			case errors.Is(err, net.ErrClosed):
				return
			case err != nil: // such as having no descriptor left
				time.Sleep(answerTime / 10)
			default:
				d.answer(conn)
			}
		}
	})
	return nil
}

// answer leaves failures for the asker to notice.
func (d *device) answer(conn *net.UnixConn) {
	defer conn.Close()
	if asker, err := protocol.PeerCredentials(conn); err == nil && asker.Privileged() {
		command, _ := os.Executable()
		_ = conn.SetDeadline(time.Now().Add(answerTime))
		_ = json.NewEncoder(conn).Encode(Context{Command: filepath.Base(command), Report: d.Report()})
	}
}

// Contexts returns those that this user may see, on the interface of an index or,
// given 0, on any.
func Contexts(index int) ([]Context, error) {
	table, err := os.ReadFile("/proc/thread-self/net/unix")
	if err != nil {
		return nil, fmt.Errorf("find the iWARP contexts: %w; mount /proc", err)
	}
	var found []*Context
	var asking sync.WaitGroup
	seen := map[string]bool{} // a socket's connections have its name too
	for _, match := range socketName.FindAllStringSubmatch(string(table), -1) {
		c := &Context{}
		c.Index, _ = strconv.Atoi(match[1])
		if seen[match[0]] || index != 0 && c.Index != index {
			continue
		}
		seen[match[0]] = true
		if conn := c.dial(match[0]); conn != nil {
			found = append(found, c)
			asking.Go(func() { c.read(conn) })
		}
	}
	asking.Wait()
	contexts := make([]Context, len(found))
	for i, c := range found {
		contexts[i] = *c
	}
	slices.SortFunc(contexts, func(a, b Context) int { return cmp.Or(a.Index-b.Index, a.PID-b.PID) })
	return contexts, nil
}

// dial returns nil for a context that has gone, or is another user's.
func (c *Context) dial(name string) *net.UnixConn {
	conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: name})
	if err != nil {
		return nil
	}
	owner, err := protocol.PeerCredentials(conn)
	if user := os.Geteuid(); err != nil || user != 0 && user != int(owner.UID) {
		_ = conn.Close() // nothing was sent
		return nil
	}
	c.PID, c.UID = owner.PID, owner.UID
	return conn
}

func (c *Context) read(conn *net.UnixConn) {
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(answerTime)) // it is open
	c.Silent = json.NewDecoder(io.LimitReader(conn, maxReport)).Decode(c) != nil
}

// Total adds up the counters of some contexts, by name.
func Total(contexts []Context) map[string]uint64 {
	total := new(iwarp.Counters).ByName()
	for i := range contexts {
		for name, count := range contexts[i].Counters.ByName() {
			total[name] += count
		}
	}
	return total
}
