package safety_test

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"testing"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/cmcore"
	"github.com/xroce/xroce/internal/roce/mad"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// A member is all that the agent hands to a user of its group, with no library around it.
type member struct {
	*client.Session
	protocol.Grant
	socket, program *os.File
	maps            maps.Files
}

func dialAsMember(host *testenv.Host, kind protocol.Kind) (session *client.Session, err error) {
	err = becomeMember(host, func() error {
		session, err = client.Dial(host.Interface, kind)
		return err
	})
	return session, err
}

func memberSession(t *testing.T, host *testenv.Host, kind protocol.Kind) *client.Session {
	t.Helper()
	session, err := dialAsMember(host, kind)
	check(t, err)
	t.Cleanup(session.Close)
	return session
}

func tryMember(t *testing.T, host *testenv.Host) (*member, error) {
	session := memberSession(t, host, protocol.ContextSession)
	grant, files, err := protocol.OpenContext.CallForFiles(t.Context(), session.Conn, protocol.OpenRequest{Layout: maps.LayoutVersion})
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { ipc.CloseFiles(files) })
	return &member{session, grant, files[0], files[1], rig.Must(maps.FilesFrom(files[protocol.HookedFiles:]))}, nil
}

func (m *member) addSegment(t *testing.T, segment maps.Segment, size int) (*os.File, error) {
	_, files, err := protocol.AddSegment.CallForFiles(t.Context(), m.Conn, protocol.SegmentRequest{Segment: segment, Size: size})
	if err != nil {
		return nil, err
	}
	t.Cleanup(func() { ipc.CloseFiles(files) })
	return files[0], nil
}

func TestOnlyRootMayOpenByDefault(t *testing.T) {
	t.Parallel()
	host := attachHooks(t, "").B
	for _, kind := range []protocol.Kind{protocol.ContextSession, protocol.CMSession, protocol.AdminSession} {
		_, err := dialAsMember(host, kind)
		wantWords(t, err, "only root", "--group")
	}
	_, err := client.Call(memberSession(t, host, protocol.ResumeSession), protocol.OpenContext, protocol.OpenRequest{Layout: maps.LayoutVersion})
	wantWords(t, err, "unknown request")
}

func TestMemberCannotReachAnotherContext(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "--group "+memberGroup)
	a, b := xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B)
	remote, overWire := connect(t, a, b, patient)
	neighbour, overLoopback := connect(t, xrocetest.Open(t, pair.B), b, patient)
	m := rig.Must(tryMember(t, pair.B))

	t.Run("by the local program", func(t *testing.T) {
		own, stolen := maps.NewTicket(m.Slot, m.Secret), maps.NewTicket(maps.SlotOf(neighbour.Number()), m.Secret)
		before := counters(t, pair.B)
		for victim, source := range map[*end]netip.Addr{overWire: pair.A.IPv4, overLoopback: pair.B.IPv4} {
			for _, ticket := range []maps.Ticket{own, stolen} {
				// Everything in the packet is right.
				frame := frameTo(pair.B, source, wire.Header{
					Opcode: 0x0a, DestQPN: victim.Number(), PSN: rig.Must(victim.Query()).RecvPSN, AckReq: true,
					Key: victim.mr.Key(), Address: victim.mr.Addr(), Length: 4,
				}, []byte("mine"))
				check(t, becomeMember(pair.B, func() error {
					verdict, _, err := link.TestRun(int(m.program.Fd()), slices.Concat(ticket[:], frame), nil)
					if verdict != link.Drop {
						t.Errorf("verdict %v", verdict)
					}
					return err
				}))
			}
		}
		after := counters(t, pair.B)
		for _, reason := range []string{"drop_wrong_peer", "drop_bad_ticket"} {
			if n := after[reason] - before[reason]; n != 2 {
				t.Errorf("%s rose by %d, want 2", reason, n)
			}
		}
	})

	t.Run("by its descriptors", func(t *testing.T) {
		id, _ := rig.Must(deviceMap(t, pair.B, "xr_owners").Info()).ID()
		check(t, becomeMember(pair.B, func() error {
			if _, err := ebpf.NewMapFromID(id); !errors.Is(err, unix.EPERM) {
				t.Errorf("opening the device's map by its ID: %v", err)
			}
			if _, err := unix.Mmap(int(m.maps.Pauses.Fd()), 0, 64, unix.PROT_WRITE, unix.MAP_SHARED); !errors.Is(err, unix.EPERM) {
				t.Errorf("mapping the device's pauses to write: %v", err)
			}
			return nil
		}))
	})

	t.Run("by its packet socket", func(t *testing.T) {
		fd := int(m.socket.Fd())
		check(t, becomeMember(pair.B, func() error {
			if err := unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_DETACH_FILTER, 0); m.Transmit != protocol.PacketSocket || err == nil {
				t.Errorf("the filter of a %s socket came off", m.Transmit)
			}
			const everyProtocol = unix.ETH_P_ALL << 8
			return unix.Bind(fd, &unix.SockaddrLinklayer{Protocol: everyProtocol, Ifindex: pair.B.Index})
		}))
		check(t, startTCP(t, pair)())
		xrocetest.Connect(t, a, pair.A.IPv4, xrocetest.Open(t, pair.B), pair.B.IPv4)
		if n, _, err := unix.Recvfrom(fd, make([]byte, 64), unix.MSG_DONTWAIT); !errors.Is(err, unix.EAGAIN) {
			t.Errorf("it received %d bytes, %v", n, err)
		}
	})

	t.Run("by asking the agent", func(t *testing.T) {
		_, err := client.Call(m.Session, protocol.Join, protocol.Membership{Group: netip.MustParseAddr("239.1.1.1"), QPN: overWire.Number()})
		wantWords(t, err, "another context")
		_, err = m.addSegment(t, maps.Segment(maps.MaxSegments), maps.PageSize) // where the next slot's segment 0 is
		wantWords(t, err, "not free")
		_, err = client.Call(m.Session, protocol.RemoveSegment, maps.Segment(maps.MaxSegments))
		wantWords(t, err, "no segment")

		admin := memberSession(t, pair.B, protocol.AdminSession)
		_, err = client.Call(admin, protocol.HandOver, "another")
		wantWords(t, err, "only root")
		_, err = client.Call(admin, protocol.StartCapture, ipc.None{})
		wantWords(t, err, "only root")
	})

	check(t, errors.Join(remote.count(), neighbour.count())) // from 0, so nothing was written
}

func TestMemberCannotTakeAPort(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "--group "+memberGroup)
	listen(t, pair.B, ":7471")
	session := memberSession(t, pair.B, protocol.CMSession)
	for port, want := range map[uint16]unix.Errno{7471: unix.EADDRINUSE, 80: unix.EACCES} {
		binding := cmcore.Binding{Space: mad.SpaceTCP, Addr: netip.AddrPortFrom(pair.B.IPv4, port), Reuse: true}
		result := rig.Must(client.Call(session, protocol.CMCall, cmcore.Command{Op: cmcore.Bind, ID: 1, Binding: binding}))
		if result.Err == nil || result.Err.Errno != want {
			t.Errorf("binding port %d: %v, want %v", port, result.Err, want)
		}
	}
}

func listen(t *testing.T, host *testenv.Host, address string) {
	xrocetest.Do(t, host.Namespace, func() error {
		manager, err := cm.Open()
		if err == nil {
			t.Cleanup(func() { check(t, manager.Close()) })
			_, err = manager.Listen(address)
		}
		return err
	})
}

func TestOnlyItsProcessResumesAContext(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "--group "+memberGroup)
	server, e := startServer(t, pair.B, xrocetest.Open(t, pair.A), asMember...)
	check(t, server.Signal(unix.SIGSTOP))
	killAgent(t, pair.B)
	check(t, xroce(t, pair.B, attach(t, pair.B)+" --group "+memberGroup))

	slot := status(t, pair.B).Contexts[0].Slot
	var owner bpf.XDPOwner
	check(t, deviceMap(t, pair.B, "xr_owners").Lookup(uint32(slot), &owner))
	held, err := client.Call(memberSession(t, pair.B, protocol.ResumeSession), protocol.Resume, protocol.Claim{Slot: slot, Secret: maps.Secret(owner.Secret)})
	if held.Known || err != nil {
		t.Errorf("the same user, with the secret, got %+v, %v", held, err)
	}
	check(t, e.count())
}

func TestDeviceMemoryStartsZeroed(t *testing.T) {
	t.Parallel()
	host := attachProcesses(t).B
	for range 3 {
		device := xrocetest.Open(t, host)
		pd := rig.Must(device.NewPD())
		for _, size := range []int{100, 100, 2 << 20, 16 << 20, 16 << 20} {
			mr := rig.Must(pd.Alloc(size, allRights))
			words := unsafe.Slice((*uint32)(unsafe.Pointer(&mr.Bytes()[0])), size/4)
			for i, word := range words {
				if words[i] = 0xdeadbeef; word != 0 {
					t.Fatalf("word %d of %d new bytes is %#x", i, size, word)
				}
			}
			check(t, mr.Close())
		}
		check(t, device.Close())
	}
}

func TestLimitsCountWhatAUserKeeps(t *testing.T) {
	t.Parallel()
	// Without CAP_SYS_ADMIN, the kernel does not tell the agent which maps exist.
	for _, capabilities := range []string{"+sys_admin", "-sys_admin"} {
		t.Run(capabilities, func(t *testing.T) {
			t.Parallel()
			host := testenv.StartPair(t, testenv.Options{}).B
			xrocetest.Run(t, host.Namespace, "setpriv", "--bounding-set", capabilities, xrocetest.Binary(t),
				"attach", "xr0", "--user-contexts", "2", "--user-memory", "128", "--group", memberGroup)
			keepMemory(t, host)
		})
	}
}

func keepMemory(t *testing.T, host *testenv.Host) {
	m := rig.Must(tryMember(t, host))
	kept := rig.Must(m.addSegment(t, 1, 64<<20))
	rig.Must(client.Call(m.Session, protocol.RemoveSegment, 1))
	_, err := m.addSegment(t, 1, 64<<20)
	wantWords(t, err, "64 MiB more", "--user-memory")
	check(t, kept.Close())
	check(t, rig.Must(m.addSegment(t, 1, 64<<20)).Close())

	closed := rig.Must(tryMember(t, host))
	rig.Must(client.Call(closed.Session, protocol.CloseContext, ipc.None{}))
	_, err = tryMember(t, host)
	wantWords(t, err, "2 contexts", "--user-contexts")
	xrocetest.Open(t, host) // another user has limits of its own
	check(t, errors.Join(closed.maps.Close(), closed.socket.Close()))
	_, err = tryMember(t, host)
	check(t, err)
}

func TestQPsHaveALimit(t *testing.T) {
	t.Parallel()
	device := xrocetest.Open(t, attachProcesses(t).B)
	pd, cq := rig.Must(device.NewPD()), rig.Must(device.NewCQ(1))
	for made := 0; ; made++ {
		if _, err := pd.NewQP(verbs.QPConfig{SendCQ: cq, RecvCQ: cq, SendDepth: 1, RecvDepth: 1}); err != nil {
			if wantWords(t, err, fmt.Sprint(verbs.MaxQPs)); made != verbs.MaxQPs || !errors.Is(err, verbs.ErrLimit) {
				t.Errorf("QP %d: %v", made, err)
			}
			return
		}
	}
}

func TestSquatterIsNamedAndToldNothing(t *testing.T) {
	t.Parallel()
	pair := attachHooks(t, "")
	e, _ := connect(t, xrocetest.Open(t, pair.A), xrocetest.Open(t, pair.B), patient)
	killAgent(t, pair.B)
	var squatter *net.UnixListener
	check(t, becomeMember(pair.B, func() (err error) {
		squatter, err = net.ListenUnix("unix", protocol.Address(pair.B.Index))
		return err
	}))
	defer squatter.Close()
	check(t, squatter.SetDeadline(time.Now().Add(xrocetest.Patience)))
	library := rig.Must(squatter.Accept())
	defer library.Close()
	if n, err := library.Read(make([]byte, 1)); n > 0 {
		t.Errorf("the library talks to a stranger: %v", err)
	}
	wantWords(t, xroce(t, pair.B, attach(t, pair.B)), fmt.Sprintf("process %d of user %d", os.Getpid(), memberUID))
	check(t, squatter.Close())
	check(t, xroce(t, pair.B, attach(t, pair.B)))
	check(t, e.count())
}
