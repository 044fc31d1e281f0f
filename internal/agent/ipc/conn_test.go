package ipc

import (
	"context"
	"errors"
	"io"
	"os"
	"strings"
	"sync"
	"testing"

	"go.uber.org/goleak"
)

const (
	echo  Method[string, string] = "echo"
	stall Method[None, None]     = "stall"
	pipe  Method[string, None]   = "pipe"
	news  Notice[string]         = "news"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// ends returns two connected ends that are not running yet.
func ends(t *testing.T) (client, server *Conn) {
	t.Helper()
	a, b, err := Pair()
	if err != nil {
		t.Fatal(err)
	}
	client, server = New(a, Limits{Bytes: 1 << 20, Files: 1}), New(b, Limits{Bytes: 1 << 10})
	echo.Handle(server, func(_ context.Context, text string) (string, error) {
		if text == "" {
			return "", errors.New("nothing to echo")
		}
		return text, nil
	})
	return client, server
}

func run(t *testing.T, conns ...*Conn) {
	for _, c := range conns {
		go c.Run()
		t.Cleanup(func() {
			c.Close()
			<-c.Done()
		})
	}
}

func TestErrorsReachTheCaller(t *testing.T) {
	client, server := ends(t)
	run(t, client, server)
	for want, call := range map[string]func() error{
		"nothing to echo": func() error { _, err := echo.Call(t.Context(), client, ""); return err },
		"unknown request": func() error { _, err := stall.Call(t.Context(), client, None{}); return err },
		"malformed":       func() error { _, err := Method[int, int](echo).Call(t.Context(), client, 1); return err },
	} {
		if err := call(); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSlowCallsBlockNothingUpToTheLimit(t *testing.T) {
	client, server := ends(t)
	started, results := make(chan None), make(chan error)
	stall.Handle(server, func(ctx context.Context, _ None) (None, error) {
		started <- None{}
		<-ctx.Done()
		return None{}, ctx.Err()
	})
	run(t, client, server)
	for range maxCalls {
		if got, err := echo.Call(t.Context(), client, "quick"); got != "quick" {
			t.Fatalf("echo gave %q, %v", got, err)
		}
		go func() {
			_, err := stall.Call(t.Context(), client, None{})
			results <- err
		}()
		<-started
	}
	if _, err := echo.Call(t.Context(), client, "x"); err == nil || !strings.Contains(err.Error(), "in progress") {
		t.Errorf("a call past the limit gave %v", err)
	}
	client.Close()
	for range maxCalls {
		if err := <-results; !errors.Is(err, ErrClosed) {
			t.Errorf("a call on a closed connection gave %v", err)
		}
	}
}

func TestCallerCanGiveUp(t *testing.T) {
	client, server := ends(t)
	ctx, cancel := context.WithCancel(t.Context())
	stall.Handle(server, func(serving context.Context, _ None) (None, error) {
		cancel()
		<-serving.Done()
		return None{}, nil
	})
	run(t, client, server)
	if _, err := stall.Call(ctx, client, None{}); !errors.Is(err, context.Canceled) {
		t.Errorf("got %v", err)
	}
}

func TestFilesCross(t *testing.T) {
	client, server := ends(t)
	pipe.HandleWithFiles(server, func(context.Context, string) (None, []*os.File, error) {
		r, w, err := os.Pipe()
		if err != nil {
			return None{}, nil, err
		}
		_, err = w.WriteString("through")
		return None{}, []*os.File{r}, errors.Join(err, w.Close())
	})
	run(t, client, server)
	_, files, err := pipe.CallForFiles(t.Context(), client, "")
	if err != nil || len(files) != 1 {
		t.Fatalf("got %d files, %v", len(files), err)
	}
	defer CloseFiles(files)
	if text, err := io.ReadAll(files[0]); string(text) != "through" {
		t.Errorf("read %q, %v", text, err)
	}
}

func TestOversizedMessageEndsTheConnection(t *testing.T) {
	client, server := ends(t)
	run(t, client, server)
	if _, err := echo.Call(t.Context(), client, strings.Repeat("x", 2<<10)); !errors.Is(err, ErrClosed) {
		t.Errorf("got %v", err)
	}
}

func TestUpdatesBuildNoBacklog(t *testing.T) {
	client, server := ends(t)
	heard := make(chan string)
	news.Handle(client, func(text string) { heard <- text })
	run(t, server)
	bulk := strings.Repeat("x", 64<<10)
	for range 2 * maxBacklog / len(bulk) {
		news.Update(server, "subject", bulk)
	}
	news.Update(server, "subject", "last")
	run(t, client)
	for text := range heard {
		if text == "last" {
			return
		}
	}
}

func TestPeerThatStopsReadingIsDropped(t *testing.T) {
	client, server := ends(t)
	run(t, server)
	bulk := strings.Repeat("x", 64<<10)
	for range 2 * maxBacklog / len(bulk) {
		news.Send(server, bulk)
	}
	<-server.Context().Done()
	run(t, client)
}

// Replies share writes and reads, and each must still get its own descriptor.
func TestFilesKeepToTheirReplies(t *testing.T) {
	client, server := ends(t)
	pipe.HandleWithFiles(server, func(_ context.Context, text string) (None, []*os.File, error) {
		news.Send(server, text)
		r, w, err := os.Pipe()
		if err != nil {
			return None{}, nil, err
		}
		_, err = w.WriteString(text)
		return None{}, []*os.File{r}, errors.Join(err, w.Close())
	})
	run(t, client, server)
	var calls sync.WaitGroup
	for i := range 200 {
		calls.Go(func() {
			want := strings.Repeat("x", i)
			_, files, err := pipe.CallForFiles(t.Context(), client, want)
			defer CloseFiles(files)
			if err != nil || len(files) != 1 {
				t.Errorf("got %d files, %v", len(files), err)
			} else if text, err := io.ReadAll(files[0]); string(text) != want {
				t.Errorf("call %d read %d bytes, %v", i, len(text), err)
			}
		})
	}
	calls.Wait()
}
