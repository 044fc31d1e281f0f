package ipc

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

func TestOnlyENOMEMCrosses(t *testing.T) {
	client, server := ends(t)
	const fail Method[unix.Errno, None] = "fail"
	fail.Handle(server, func(_ context.Context, errno unix.Errno) (None, error) {
		return None{}, fmt.Errorf("make a map: %w", errno)
	})
	run(t, client, server)
	for errno, crosses := range map[unix.Errno]bool{unix.ENOMEM: true, unix.EPERM: false} {
		_, err := fail.Call(t.Context(), client, errno)
		if errors.Is(err, unix.ENOMEM) != crosses || fmt.Sprint(err) != "make a map: "+errno.Error() {
			t.Errorf("%v arrived as %#v", errno, err)
		}
	}
}

func TestMessageOfTheWrongKindIsNotServed(t *testing.T) {
	client, server := ends(t)
	stall.Handle(server, func(context.Context, None) (None, error) {
		t.Error("a method ran on the reader")
		return None{}, nil
	})
	news.Handle(server, func(string) { t.Error("a notice ran out of order") })
	run(t, client, server)
	Notice[None](stall).Send(client, None{})
	if _, err := Method[string, None](news).Call(t.Context(), client, "x"); err == nil {
		t.Error("a notice was answered")
	}
}

func TestCloseDoesNotWaitForANotice(t *testing.T) {
	client, server := ends(t)
	started, finish := make(chan None), make(chan None)
	defer close(finish)
	news.Handle(server, func(string) {
		close(started)
		<-finish
	})
	run(t, client, server)
	news.Send(client, "slow")
	<-started
	server.Close()
	select {
	case <-server.Context().Done():
	case <-time.After(10 * time.Second):
		t.Error("the connection's context is still alive")
	}
}
