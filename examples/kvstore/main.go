// Kvstore is a key-value store whose GETs never reach the server's process.
//
//	kvstore serve :7472
//	kvstore client HOST:7472
//
// The client takes lines of "put KEY VALUE" and "get KEY". A PUT is a SEND, which
// the server handles. A GET is an RDMA READ of a hash table in device memory,
// which XDP answers: stop the server with SIGSTOP, and a connected client's GETs
// go on. Anyone who can reach the port can read and write the store.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

func main() {
	commands := map[string]func(host *cm.Host, pd *verbs.PD, address string) error{"serve": serve, "client": runClient}
	if len(os.Args) != 3 || commands[os.Args[1]] == nil {
		fmt.Fprintln(os.Stderr, "usage: kvstore serve [HOST]:PORT\n       kvstore client HOST:PORT")
		os.Exit(2)
	}
	if err := run(commands[os.Args[1]], os.Args[2]); err != nil {
		fmt.Fprintln(os.Stderr, "kvstore:", err)
		os.Exit(1)
	}
}

func run(command func(*cm.Host, *verbs.PD, string) error, address string) error {
	device, err := verbs.Open("", verbs.Options{}) // the host's only one
	if err != nil {
		return err
	}
	defer device.Close()
	host, err := cm.Open(device.Name())
	if err != nil {
		return err
	}
	defer host.Close()
	pd, err := device.NewPD()
	if err != nil {
		return err
	}
	return command(host, pd, address)
}

// A link is a QP with one operation under way at a time, and a buffer for it.
type link struct {
	qp     *verbs.QP
	cq     *verbs.CQ
	buffer *verbs.MR
}

func newLink(pd *verbs.PD) (l link, err error) {
	if l.cq, err = pd.Device().NewCQ(4); err != nil {
		return l, err
	}
	if l.buffer, err = pd.Alloc(slotSize, verbs.LocalWrite); err != nil {
		return l, errors.Join(err, l.cq.Close())
	}
	if l.qp, err = pd.NewQP(verbs.QPConfig{SendCQ: l.cq, RecvCQ: l.cq, MaxInline: slotSize}); err != nil {
		return l, errors.Join(err, l.buffer.Close(), l.cq.Close())
	}
	return l, nil
}

func (l link) Close() error { return errors.Join(l.qp.Close(), l.buffer.Close(), l.cq.Close()) }

func (l link) slot() *slot { return (*slot)(l.buffer.Bytes()) }

func (l link) postReceive() error {
	_, err := l.qp.PostRecv(verbs.RecvWR{Local: l.buffer.Slice(0, slotSize)})
	return err
}

// exchange posts work, and waits for the next completion.
func (l link) exchange(ctx context.Context, work ...verbs.SendWR) (verbs.Completion, error) {
	var done [1]verbs.Completion
	_, err := l.qp.PostSend(work...)
	if err == nil {
		_, err = l.cq.Wait(ctx, done[:])
	}
	return done[0], errors.Join(err, done[0].Err())
}
