// Filecopy copies a file by RDMA READ.
//
//	filecopy serve :7471 FILE
//	filecopy get HOST:7471 FILE
//
// The server only registers the file and says where it is. The client pulls it,
// several READs at a time, and checks its SHA-256. Anyone who can reach the port
// can read the file.
package main

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/signal"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// An offer travels in the private data of the connection's acceptance.
type offer struct {
	Region verbs.Region
	Sum    [sha256.Size]byte
}

func main() {
	commands := map[string]func(ctx context.Context, host *cm.Host, address, path string) error{"serve": serve, "get": get}
	if len(os.Args) != 4 || commands[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "usage: filecopy serve [HOST]:PORT FILE\n       filecopy get HOST:PORT FILE")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	host, err := cm.Open()
	if err == nil {
		err = commands[os.Args[1]](ctx, host, os.Args[2], os.Args[3])
		host.Close()
	}
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "filecopy:", err)
		os.Exit(1)
	}
}

// An end is a QP with a PD and a CQ of its own.
type end struct {
	pd *verbs.PD
	cq *verbs.CQ
	qp *verbs.QP
}

func newEnd(device *verbs.Device) (e end, err error) {
	if e.pd, err = device.NewPD(); err != nil {
		return e, err
	}
	if e.cq, err = device.NewCQ(depth); err != nil {
		return e, errors.Join(err, e.pd.Close())
	}
	if e.qp, err = e.pd.NewQP(verbs.QPConfig{SendCQ: e.cq, RecvCQ: e.cq}); err != nil {
		return e, errors.Join(err, e.cq.Close(), e.pd.Close())
	}
	return e, nil
}

func (e end) Close() error { return errors.Join(e.qp.Close(), e.cq.Close(), e.pd.Close()) }
