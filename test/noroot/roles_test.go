package noroot_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// roles are what this program does when its first argument names one. None of them has
// an xroce command at hand.
var roles = map[string]func(args []string) error{
	"confine": confine, "devices": listDevices, "open": openDevice, "echo": echo, "call": call,
	"squat": squat, "greet": greet, "member": member,
}

// confine runs a command under a seccomp filter.
func confine(command []string) error {
	const (
		load, jumpIfEqual, jumpIfAbove = unix.BPF_LD | unix.BPF_W | unix.BPF_ABS, unix.BPF_JMP | unix.BPF_JEQ, unix.BPF_JMP | unix.BPF_JGT
		lastOfLinux510                 = unix.SYS_PROCESS_MADVISE
		thirdArgument                  = 32
	)
	var filter []unix.SockFilter
	rule := func(test uint16, value, verdict uint32) {
		filter = append(filter, unix.SockFilter{Code: test, K: value, Jf: 1}, unix.SockFilter{Code: unix.BPF_RET, K: verdict})
	}
	filter = append(filter, unix.SockFilter{Code: load})
	rule(jumpIfEqual, unix.SYS_BPF, unix.SECCOMP_RET_KILL_PROCESS)
	rule(jumpIfAbove, lastOfLinux510, unix.SECCOMP_RET_ERRNO|uint32(unix.ENOSYS))
	// Docker refuses these to a container with no added capability.
	for _, call := range []uint32{
		unix.SYS_USERFAULTFD, unix.SYS_SETNS, unix.SYS_UNSHARE, unix.SYS_MOUNT, unix.SYS_PIDFD_GETFD, unix.SYS_PROCESS_MADVISE,
		unix.SYS_IO_URING_SETUP, unix.SYS_PERF_EVENT_OPEN, unix.SYS_KCMP, unix.SYS_GET_MEMPOLICY, unix.SYS_MBIND,
	} {
		rule(jumpIfEqual, call, unix.SECCOMP_RET_ERRNO|uint32(unix.EPERM))
	}
	filter = append(filter, unix.SockFilter{Code: jumpIfEqual, K: unix.SYS_GETSOCKOPT, Jf: 3}, unix.SockFilter{Code: load, K: thirdArgument})
	rule(jumpIfEqual, unix.SO_PEERPIDFD, unix.SECCOMP_RET_ERRNO|uint32(unix.ENOPROTOOPT))
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})

	path, err := exec.LookPath(command[0])
	if err != nil {
		return err
	}
	runtime.LockOSThread()
	exitIf(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	header := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if _, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, 0, uintptr(unsafe.Pointer(&header))); errno != 0 {
		return errno
	}
	return unix.Exec(path, command, os.Environ())
}

func listDevices([]string) error {
	names, err := verbs.Devices()
	fmt.Println(strings.Join(names, " "))
	return err
}

// openDevice moves verified data between two contexts of a device. With a second
// argument, it then waits for the device's removal.
func openDevice(args []string) error {
	var devices [2]*verbs.Device
	var ends [2]*xrocetest.End
	for i := range ends {
		var err error
		devices[i], err = verbs.Open(args[0], verbs.Options{})
		exitIf(err)
		ends[i], err = xrocetest.NewEnd(devices[i], netip.Addr{})
		exitIf(err)
	}
	exitIf(errors.Join(ends[0].Connect(ends[1].Offer), ends[1].Connect(ends[0].Offer)))
	exitIf(errors.Join(ends[0].Transfer(), ends[1].Transfer()))
	if _, err := unix.Wait4(-1, nil, unix.WNOHANG, nil); !errors.Is(err, unix.ECHILD) {
		return errors.New("the program has been left with a child")
	}
	fmt.Println("verified on", devices[0].Name())
	for len(args) > 1 {
		event, err := devices[0].Events().Wait(context.Background())
		if err != nil || event.Type == verbs.EventDeviceRemoved {
			return err
		}
	}
	return nil
}

func echo(args []string) error {
	host, err := cm.Open()
	exitIf(err)
	listener, err := host.ListenStream(args[0])
	exitIf(err)
	fmt.Println("listening")
	for {
		conn, err := listener.Accept()
		exitIf(err)
		go func() {
			_, _ = io.Copy(conn, conn) // its client may be killed
			_ = conn.Close()
		}()
	}
}

// call has an echo server return verified data. With a second argument, it does so
// again on each SIGUSR1.
func call(args []string) error {
	again := make(chan os.Signal, 1)
	signal.Notify(again, unix.SIGUSR1)
	host, err := cm.Open()
	exitIf(err)
	conn, err := host.DialStream(context.Background(), args[0])
	exitIf(err)
	for round := 1; ; round++ {
		sent, echoed := make([]byte, 300_001), make([]byte, 300_001)
		pattern.Seed(round).Fill(sent)
		go func() { _, _ = conn.Write(sent) }() // the reader notices a failure
		_, err := io.ReadFull(conn, echoed)
		exitIf(errors.Join(err, pattern.Seed(round).Check(echoed)))
		fmt.Println("verified round", round)
		if len(args) == 1 {
			return host.Close()
		}
		<-again
	}
}

// member joins a group on a device and, under its own name, sends to it until it has
// heard all the other names. It then goes on sending.
func member(args []string) error {
	const qkey, slot, depth = 7, 128, 64
	group, name := netip.MustParseAddr(args[1]), args[2]
	missing := map[string]bool{}
	for _, other := range args[3:] {
		missing[other] = true
	}
	device, err := verbs.Open(args[0], verbs.Options{})
	exitIf(err)
	pd, pdErr := device.NewPD()
	cq, cqErr := device.NewCQ(2 * depth)
	exitIf(errors.Join(pdErr, cqErr))
	qp, qpErr := pd.NewQP(verbs.QPConfig{Type: verbs.UD, SendCQ: cq, RecvCQ: cq, QKey: qkey, RecvDepth: depth, MaxInline: slot})
	mr, mrErr := pd.Register(make([]byte, depth*slot), verbs.LocalWrite)
	ah, ahErr := pd.NewAH(verbs.Path{Peer: group})
	exitIf(errors.Join(qpErr, mrErr, ahErr))
	exitIf(errors.Join(qp.Activate(), qp.Join(group)))
	post := func(i int) {
		_, err := qp.PostRecv(verbs.RecvWR{ID: uint64(i), Local: mr.Slice(i*slot, slot)})
		exitIf(err)
	}
	for i := range depth {
		post(i)
	}
	for range time.Tick(20 * time.Millisecond) {
		_, err := qp.PostSend(verbs.SendWR{Flags: verbs.Unsignaled, Inline: []byte(name), To: verbs.Destination{AH: ah, QPN: 0xffffff, QKey: qkey}})
		exitIf(err)
		var done [depth]verbs.Completion
		n, err := cq.Poll(done[:])
		exitIf(err)
		for _, c := range done[:n] {
			exitIf(c.Err())
			delete(missing, string(mr.Bytes()[c.ID*slot:][verbs.GRHLen:c.Len]))
			post(int(c.ID))
		}
		if len(missing) == 0 {
			fmt.Println("heard all")
		}
	}
	return nil
}

// squat holds an address of a network.
func squat(args []string) (err error) {
	var socket io.Closer
	if args[0] == "udp" {
		socket, err = net.ListenPacket(args[0], args[1])
	} else {
		socket, err = net.Listen(args[0], args[1])
	}
	exitIf(err)
	fmt.Println("holding")
	time.Sleep(xrocetest.Patience)
	return socket.Close()
}

// greet asks for a context at an address, whoever is there.
func greet(args []string) error {
	socket, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: args[0]})
	exitIf(err)
	_, err = client.Greet(socket, "any", protocol.ContextSession)
	return err
}
