package examples_test

import (
	"bufio"
	"bytes"
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func build(t *testing.T, source string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "example")
	if out, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-o", path, source).CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return path
}

func TestTheManualsClientAndServer(t *testing.T) {
	page, err := os.ReadFile("../docs/api.md")
	check(t, err)
	_, code, _ := strings.Cut(string(page), "```go\n")
	code, _, _ = strings.Cut(code, "```")
	source := filepath.Join(t.TempDir(), "main.go")
	check(t, os.WriteFile(source, []byte(code), 0o600))
	program := build(t, source)

	pair := testenv.StartPair(t, testenv.Options{})
	server := xrocetest.Start(t, pair.A.Namespace, program)
	server.Await("listening")
	xrocetest.Run(t, pair.B.Namespace, program, pair.A.IPv4.String()+":7471", "hello over RDMA")
	check(t, server.Wait())
	if got := server.Stdout(); got != "listening\nhello over RDMA\n" {
		t.Errorf("the server printed %q", got)
	}
}

func TestFileCopy(t *testing.T) {
	program, dir := build(t, "./filecopy"), t.TempDir()
	pair := testenv.StartPair(t, testenv.Options{})
	xrocetest.AttachPair(t, pair)
	for i, size := range []int{0, 1, 9<<20 + 17} {
		contents, original, copied := make([]byte, size), filepath.Join(dir, fmt.Sprint(size)), filepath.Join(dir, "copy")
		pattern.Seed(1).Fill(contents)
		check(t, os.WriteFile(original, contents, 0o600))
		address := fmt.Sprintf("%s:%d", pair.A.IPv4, 7471+i)
		xrocetest.Start(t, pair.A.Namespace, program, "serve", address, original).Await("serving")

		client := xrocetest.Start(t, pair.B.Namespace, program, "get", address, copied)
		check(t, client.Wait())
		got, err := os.ReadFile(copied)
		if err != nil || !bytes.Equal(got, contents) || !strings.HasPrefix(client.Stdout(), fmt.Sprintf("%x ", sha256.Sum256(contents))) {
			t.Errorf("%d bytes: the copy differs (%v); the client said %q", size, err, client.Stdout())
		}
		if size == 0 {
			continue
		}
		if !strings.Contains(client.Stderr(), "100%") {
			t.Errorf("no progress bar in %q", client.Stderr())
		}

		check(t, os.WriteFile(original, append([]byte{^contents[0]}, contents[1:]...), 0o600))
		err = xrocetest.Start(t, pair.B.Namespace, program, "get", address, copied).Wait()
		if got, _ := os.ReadFile(copied); err == nil || !strings.Contains(err.Error(), "checksum is wrong") || !bytes.Equal(got, contents) {
			t.Errorf("a changed file gave %v, or replaced the good copy", err)
		}
	}
}

func TestGETsOutliveAStoppedServer(t *testing.T) {
	program := build(t, "./kvstore")
	pair := testenv.StartPair(t, testenv.Options{})
	serverAgent, _ := xrocetest.AttachPair(t, pair)
	server := xrocetest.Start(t, pair.A.Namespace, program, "serve", ":7472")
	server.Await("serving")

	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	client := pair.B.Command(ctx, program, "client", pair.A.IPv4.String()+":7472")
	client.Stderr = t.Output()
	in, err := client.StdinPipe()
	check(t, err)
	out, err := client.StdoutPipe()
	check(t, err)
	check(t, client.Start())
	answers := bufio.NewScanner(out)
	say := func(line, want string) {
		t.Helper()
		fmt.Fprintln(in, line)
		if !answers.Scan() || answers.Text() != want {
			t.Fatalf("%s: got %q, want %q", line, answers.Text(), want)
		}
	}

	const keys = 1000 // enough for collisions
	for i := range keys {
		say(fmt.Sprintf("put key%d first", i), "ok")
		say(fmt.Sprintf("put key%d value %[1]d", i), "ok")
	}
	say("put big "+strings.Repeat("x", 248), "key and value have 251 bytes, and 250 fit")

	check(t, server.Signal(syscall.SIGSTOP))
	var info unix.Siginfo
	check(t, unix.Waitid(unix.P_PID, server.Pid, &info, unix.WSTOPPED, nil))
	before, err := serverAgent.Counters()
	check(t, err)
	for i := range keys {
		say(fmt.Sprintf("get key%d", i), fmt.Sprintf(`"value %d"`, i))
	}
	say("get absent", "not found")
	after, err := serverAgent.Counters()
	check(t, err)
	if answered := after["answered_in_xdp"] - before["answered_in_xdp"]; answered < keys {
		t.Errorf("XDP answered %d READs", answered)
	}

	check(t, server.Signal(syscall.SIGCONT))
	say("put key0 again", "ok")
	say("get key0", `"again"`)
	check(t, in.Close())
	check(t, client.Wait())
}
