package main

import (
	"context"
	"encoding/binary"
	"errors"
	"log"
	"sync"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

// The answers to a PUT, which travel as immediate data.
const refused, stored = 0, 1

type server struct {
	pd    *verbs.PD
	table *verbs.MR
	mu    sync.Mutex // among writers; readers have only the CRC
}

func serve(host *cm.Host, pd *verbs.PD, address string) error {
	// Alloc, and not Register: XDP reaches only device memory.
	table, err := pd.Alloc(slots*slotSize, verbs.RemoteRead|verbs.ZeroBased)
	if err != nil {
		return err
	}
	empty, _ := newSlot("", "")
	for i := range slots {
		copy(table.Bytes()[i*slotSize:], empty[:])
	}
	listener, err := host.Listen(address)
	if err != nil {
		return err
	}
	log.Printf("serving on %s", listener.Addr())
	s := &server{pd: pd, table: table}
	for {
		request, err := listener.Accept(context.Background())
		if err != nil {
			return err
		}
		go func() {
			// A disconnection flushes the receive that is waiting.
			if err := s.attend(request); !errors.Is(err, verbs.ErrFlushed) {
				_ = request.Reject(nil) // if it is still unanswered
				log.Printf("%s: %v", request.RemoteAddr(), err)
			}
		}()
	}
}

func (s *server) attend(request *cm.Request) error {
	l, err := newLink(s.pd)
	if err != nil {
		return err
	}
	defer l.Close()
	if err := errors.Join(l.qp.Init(), l.postReceive()); err != nil {
		return err
	}
	region, err := binary.Append(nil, binary.BigEndian, s.table.Region())
	if err != nil {
		return err
	}
	ctx := context.Background()
	conn, err := request.Accept(ctx, l.qp, cm.Options{PrivateData: region})
	if err != nil {
		return err
	}
	defer conn.Close()
	for _, err = l.exchange(ctx); err == nil; {
		answer := verbs.SendWR{Op: verbs.SendImm, Flags: verbs.Unsignaled, Imm: s.put(l.slot())}
		if err = l.postReceive(); err == nil {
			_, err = l.exchange(ctx, answer)
		}
	}
	return err
}

func (s *server) put(entry *slot) uint32 {
	key, _, intact := entry.entry()
	if !intact || key == "" {
		return refused
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	for offset := range places(key) {
		place := (*slot)(s.table.Bytes()[offset:])
		if held, _, _ := place.entry(); held == key || held == "" {
			*place = *entry
			return stored
		}
	}
	return refused
}
