//go:build full

package interop

import (
	"bufio"
	"fmt"
	"net"
	"net/netip"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv/guest"
	"github.com/xroce/xroce/verbs"
)

// The values of libibverbs.
var (
	ibvQPTypes = map[verbs.QPType]int{verbs.RC: 2, verbs.UC: 3, verbs.UD: 4}
	ibvOpcodes = map[verbs.Op]int{
		verbs.Write: 0, verbs.WriteImm: 1, verbs.Send: 2, verbs.SendImm: 3, verbs.Read: 4,
		verbs.CompareSwap: 5, verbs.FetchAdd: 6, verbs.SendInvalidate: 9, verbs.AtomicWrite: 15,
	}
	// Soft-RoCE reports an invalidation by the kernel's flag, 4, and not by IBV_WC_WITH_INV.
	ibvFlags = map[uint64]verbs.CompletionFlags{1: verbs.HasGRH, 2: verbs.HasImm, 4: verbs.HasInvalidated}
)

// puppets starts testdata/puppet.c in the guest, once for each case. It needs no privilege.
type puppets struct {
	// listener always has a connection from the guest waiting, on which a line starts a puppet.
	listener   *net.TCPListener
	IPv4, IPv6 gid
}

// A gid is an address of the guest, and its place in Soft-RoCE's table.
type gid struct {
	Addr  netip.Addr
	Index string
}

func preparePuppets(t *testing.T, l lab) *puppets {
	program := filepath.Join(l.guest.Share, "puppet")
	if out, err := exec.Command("cc", "-Wall", "-Werror", "-o", program, "testdata/puppet.c", "-libverbs").CombinedOutput(); err != nil {
		t.Fatalf("compile the peer: %v\n%s", err, out)
	}
	// virtio-net sets its multicast filter only some time after a join has returned.
	indices := strings.Fields(rig.Must(l.guest.Run(patiently(t), "ip link set "+guest.Interface+" allmulticast on && echo $GID4 $GID6")).Stdout)
	p := &puppets{IPv4: gid{l.guest.IPv4, indices[0]}, IPv6: gid{l.guest.IPv6, indices[1]}}
	xrocetest.Do(t, l.host.Namespace, func() (err error) {
		p.listener, err = net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(l.host.IPv4, 0)))
		return err
	})
	job := l.startInGuest(t, fmt.Sprintf("while exec 7<>/dev/tcp/%s && read <&7; do %s <&7 >&7 & done",
		strings.Replace(p.listener.Addr().String(), ":", "/", 1), program))
	t.Cleanup(func() {
		_ = p.listener.Close()
		if t.Failed() {
			t.Log("the guest:", job.Result().Stderr)
		}
	})
	return p
}

func (ps *puppets) gid(c *rig.Case) gid {
	if c.IPv6 {
		return ps.IPv6
	}
	return ps.IPv4
}

// puppet is a QP of Soft-RoCE, with memory.
type puppet struct {
	c       *rig.Case
	conn    net.Conn
	answers *bufio.Reader
	gid     string
	number  verbs.QPN
	memory  verbs.Remote
}

func (ps *puppets) start(c *rig.Case, kind verbs.QPType, srq bool) *puppet {
	p := &puppet{c: c, gid: ps.gid(c).Index}
	c.Check(ps.listener.SetDeadline(time.Now().Add(xrocetest.Patience)))
	p.conn = rig.Keep(c, rig.Must(ps.listener.Accept()))
	c.Check(p.conn.SetDeadline(time.Now().Add(xrocetest.Patience)))
	p.answers = bufio.NewReader(p.conn)
	rig.Must(fmt.Fprintln(p.conn))
	made := p.ask("create %d %d", ibvQPTypes[kind], map[bool]int{true: 1}[srq])
	p.number, p.memory = verbs.QPN(made[0]), verbs.Remote{Addr: made[1], Key: verbs.Key(made[2])}
	return p
}

func (p *puppet) ask(format string, args ...any) (numbers []uint64) {
	p.c.Helper()
	_, err := fmt.Fprintf(p.conn, format+"\n", args...)
	p.c.Check(err)
	line, err := p.answers.ReadString('\n')
	if err != nil {
		p.c.Fatalf("the peer did not answer %q: %v", format, err)
	}
	for field := range strings.FieldsSeq(line) {
		numbers = append(numbers, rig.Must(strconv.ParseUint(field, 10, 64)))
	}
	return numbers
}

func asGID(addr netip.Addr) netip.Addr { return netip.AddrFrom16(addr.As16()) }

func (p *puppet) connect(to netip.Addr, qpn verbs.QPN) {
	p.ask("connect %s %s %d", p.gid, asGID(to), qpn)
}

func (p *puppet) fill(seed pattern.Seed, length int) {
	data := make([]byte, length)
	seed.Fill(data)
	p.ask("put %d %s", length, strings.Trim(fmt.Sprintf("%d", data), "[]"))
}

func (p *puppet) bytes(length int) (data []byte) {
	for _, n := range p.ask("get %d", length) {
		data = append(data, byte(n))
	}
	return data
}

func (p *puppet) receive() { p.ask("receive") }

func (p *puppet) post(op verbs.Op, length int, remote verbs.Remote, imm uint32) {
	p.ask("post %d %d %d %d %d", ibvOpcodes[op], length, remote.Addr, remote.Key, imm)
}

func (p *puppet) sent(want verbs.Status) { p.received(want) }

// received returns the next completion, for the puppet has only one CQ.
func (p *puppet) received(want verbs.Status) verbs.Completion {
	p.c.Helper()
	wc := p.ask("poll")
	got := verbs.Completion{Status: verbs.Status(wc[0]), Len: int(wc[1])}
	if got.Status != want {
		p.c.Fatalf("Soft-RoCE's work ended with %q, want %q", got.Status, want)
	}
	for bit, flag := range ibvFlags {
		if wc[2]&bit != 0 {
			got.Flags |= flag
		}
	}
	if got.Flags&verbs.HasInvalidated != 0 {
		got.Invalidated = verbs.Key(wc[3])
	} else if got.Flags&verbs.HasImm != 0 {
		got.Imm = uint32(wc[3])
	}
	return got
}

func (p *puppet) region() verbs.Remote { return p.memory }

func (p *puppet) bind(kind verbs.WindowType, length int) verbs.Remote {
	key := verbs.Key(p.ask("bind %d %d", kind, length)[0])
	p.sent(verbs.Success)
	return verbs.Remote{Addr: p.memory.Addr, Key: key}
}
