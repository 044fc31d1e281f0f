package main

import (
	"context"
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/xroce/xroce/bench/report"
	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// dialers is how many connections are under way at once.
const dialers = 16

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

// connectionRate times whole lives: a new QP at each end, the handshake, and the close.
func connectionRate(ctx context.Context, l *lab) (sample report.Sample, err error) {
	address := netip.AddrPortFrom(l.B.IPv4, connPort).String()
	err = l.withEnds(func(a, b *end) error {
		return l.withHosts(func(near, far *cm.Host) error {
			listener, err := far.Listen(address)
			if err != nil {
				return err
			}
			var made atomic.Uint64
			group, ctx := errgroup.WithContext(ctx)
			start := time.Now()
			for range dialers {
				group.Go(func() (err error) {
					for err == nil && time.Since(start) < l.duration {
						err = connectOnce(ctx, a, b, listener, func(qp *verbs.QP) (*cm.Conn, error) {
							return near.Dial(ctx, address, qp, cm.Options{})
						})
						made.Add(1)
					}
					return err
				})
			}
			err = group.Wait()
			sample = figure(report.Rate, float64(made.Load())/time.Since(start).Seconds())
			return err
		})
	})
	return sample, err
}

// connectOnce dials one connection and accepts one, which may be another dialer's.
func connectOnce(ctx context.Context, a, b *end, listener *cm.Listener, dial func(*verbs.QP) (*cm.Conn, error)) error {
	group, ctx := errgroup.WithContext(ctx)
	group.Go(func() error {
		request, err := listener.Accept(ctx)
		if err != nil {
			return err
		}
		return b.withQP(func(qp *verbs.QP) error {
			conn, err := request.Accept(ctx, qp, cm.Options{})
			if err != nil {
				return err
			}
			select {
			case <-conn.Done():
			case <-ctx.Done():
			}
			return errors.Join(ctx.Err(), conn.Close())
		})
	})
	group.Go(func() error {
		return a.withQP(func(qp *verbs.QP) error {
			conn, err := dial(qp)
			if err != nil {
				return err
			}
			return conn.Close()
		})
	})
	return group.Wait()
}

func (e *end) withQP(f func(*verbs.QP) error) error {
	qp, err := e.newQP(verbs.QPConfig{})
	if err != nil {
		return err
	}
	return errors.Join(f(qp), qp.Close())
}
