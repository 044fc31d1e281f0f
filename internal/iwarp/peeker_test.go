package iwarp

import (
	"net"
	"testing"

	"golang.org/x/sys/unix"
)

func TestLongOutputLeavesNoInputToCauseAReset(t *testing.T) {
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	must(err)
	defer listener.Close()
	peer, err := net.DialTCP("tcp", nil, listener.Addr().(*net.TCPAddr))
	must(err)
	defer peer.Close()
	accepted, err := listener.AcceptTCP()
	must(err)
	defer accepted.Close()
	file, err := accepted.File()
	must(err)
	defer file.Close()
	fd := int(file.Fd())
	must(unix.SetNonblock(fd, false))

	p := newPeeker(fd)
	_, err = peer.Write([]byte("request"))
	must(err)
	n, _, err := unix.Recvfrom(fd, make([]byte, 64), unix.MSG_PEEK)
	must(err)
	p.arrived(n, unix.MSG_PEEK)
	for _, step := range []struct{ written, unread int }{{shortArrival, n}, {1, 0}} {
		p.wrote(fd, step.written)
		unread, err := unix.IoctlGetInt(fd, unix.SIOCINQ)
		if must(err); unread != step.unread {
			t.Errorf("after %d more bytes of output, %d are unread, want %d", step.written, unread, step.unread)
		}
	}
}
