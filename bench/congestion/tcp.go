package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs/congestion"
)

// tcpGoodput is scenario.Goodput for one connection of the kernel's TCP.
func (l *lab) tcpGoodput(link scenario.Link, algorithm string, length time.Duration) (congestion.Rate, error) {
	// A lost SYN would cost a second, so the loss starts afterwards.
	scenario.Prepare(l, scenario.Lossy(0))
	in, out, err := connectTCP(l.Switch.Hosts[1], l.Switch.Hosts[0], algorithm)
	if err != nil {
		return 0, err
	}
	defer in.Close()
	defer out.Close()
	scenario.Prepare(l, link)
	return measureTCP(in, out, length/10, length-length/10)
}

// measureTCP sends until out is closed, and returns the goodput after a warm-up.
func measureTCP(in, out net.Conn, warmUp, length time.Duration) (congestion.Rate, error) {
	go func() {
		var err error
		for message := make([]byte, 64<<10); err == nil; {
			_, err = out.Write(message)
		}
	}()
	receive := func(d time.Duration) (int, error) {
		if err := in.SetDeadline(time.Now().Add(d)); err != nil {
			return 0, err
		}
		n, err := io.Copy(io.Discard, in)
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = nil
		}
		return int(n), err
	}
	_, warmUpErr := receive(warmUp)
	n, err := receive(length)
	return congestion.RateOf(n, length), errors.Join(warmUpErr, err)
}

func connectTCP(sender, receiver *testenv.Host, algorithm string) (in, out net.Conn, err error) {
	var listener net.Listener
	err = receiver.Do(func() (err error) {
		listener, err = net.Listen("tcp", netip.AddrPortFrom(receiver.IPv4, 0).String())
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	defer listener.Close()
	dialer := net.Dialer{Timeout: 5 * time.Second, Control: func(_, _ string, socket syscall.RawConn) error {
		var err error
		controlErr := socket.Control(func(fd uintptr) {
			if unix.SetsockoptString(int(fd), unix.IPPROTO_TCP, unix.TCP_CONGESTION, algorithm) != nil {
				err = fmt.Errorf("this kernel has no %s", algorithm)
			}
		})
		return errors.Join(controlErr, err)
	}}
	err = sender.Do(func() (err error) {
		out, err = dialer.DialContext(context.Background(), "tcp", listener.Addr().String())
		return err
	})
	if err != nil {
		return nil, nil, err
	}
	if in, err = listener.Accept(); err != nil {
		return nil, nil, errors.Join(err, out.Close())
	}
	return in, out, nil
}
