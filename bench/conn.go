package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/verbs/cm"
)

const connPort = 7471

// withHosts calls f with a link to each host's connection manager.
func (l *lab) withHosts(f func(a, b *cm.Host) error) error {
	var hosts [2]*cm.Host
	for i, host := range l.Hosts {
		err := host.Do(func() (err error) {
			hosts[i], err = cm.Open(host.Interface)
			return err
		})
		if err != nil {
			return err
		}
		defer hosts[i].Close()
	}
	return f(hosts[0], hosts[1])
}

// A connCase moves bytes through a net.Conn, one way or in a ping-pong.
type connCase struct {
	size                int
	pingPong, tcp, ipv6 bool
	network             network
}

func (c connCase) String() string {
	name := "net.Conn over RDMA"
	if c.tcp {
		name = "net.Conn over TCP"
	}
	if name += ", " + sizeName(c.size); c.pingPong {
		name += ", ping-pong"
	}
	if c.ipv6 {
		name += ", IPv6"
	}
	if c.tcp && c.network == attached {
		name += ", xroce attached"
	}
	return name
}

func (c connCase) trial() trial {
	run := func(ctx context.Context, l *lab) (sample report.Sample, err error) {
		address := netip.AddrPortFrom(l.B.IPv4, connPort).String()
		if c.ipv6 {
			address = netip.AddrPortFrom(l.B.IPv6, connPort).String()
		}
		if c.tcp {
			return c.overTCP(ctx, l, address)
		}
		err = l.withHosts(func(a, b *cm.Host) error {
			listener, err := b.ListenStream(address)
			if err != nil {
				return err
			}
			sample, err = c.run(ctx, l.duration, listener, func() (net.Conn, error) { return a.DialStream(ctx, address) })
			return err
		})
		return sample, err
	}
	return trial{name: c.String(), network: c.network, run: run, checks: true}
}

func (c connCase) overTCP(ctx context.Context, l *lab, address string) (report.Sample, error) {
	var listener net.Listener
	err := l.B.Do(func() (err error) {
		listener, err = net.Listen("tcp", address)
		return err
	})
	if err != nil {
		return report.Sample{}, err
	}
	return c.run(ctx, l.duration, listener, func() (conn net.Conn, err error) {
		err = l.A.Do(func() error {
			conn, err = new(net.Dialer).DialContext(ctx, "tcp", address)
			return err
		})
		return conn, err
	})
}

func (c connCase) run(ctx context.Context, duration time.Duration, listener net.Listener, dial func() (net.Conn, error)) (report.Sample, error) {
	defer listener.Close()
	limit, _ := ctx.Deadline()
	var count uint64
	var finish time.Time
	var server errgroup.Group
	server.Go(func() error {
		buffer := make([]byte, c.size)
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		defer conn.Close()
		for err = conn.SetDeadline(limit); err == nil; count++ {
			if _, err = io.ReadFull(conn, buffer); errors.Is(err, io.EOF) {
				finish = time.Now()
				return contents.Check(buffer)
			} else if err == nil && c.pingPong {
				_, err = conn.Write(buffer)
			}
		}
		return fmt.Errorf("server: %w", err)
	})
	conn, err := dial()
	if err != nil {
		return report.Sample{}, err
	}
	defer conn.Close()
	message := make([]byte, c.size)
	contents.Fill(message)
	start := time.Now()
	for err = conn.SetDeadline(limit); err == nil && time.Since(start) < duration; {
		if _, err = conn.Write(message); err == nil && c.pingPong {
			_, err = io.ReadFull(conn, message)
		}
	}
	if err := errors.Join(err, conn.(interface{ CloseWrite() error }).CloseWrite(), server.Wait()); err != nil {
		return report.Sample{}, err
	}
	if c.pingPong {
		return latencySample(2*count, c.size, micros(finish.Sub(start))/float64(2*count)), nil
	}
	return streamSample(count, c.size, float64(count)/finish.Sub(start).Seconds()), nil
}
