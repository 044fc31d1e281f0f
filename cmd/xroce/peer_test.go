package main

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/decode"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/verbs"
)

// startTool starts xroce after a wrapper, if any, with arguments split at spaces.
func startTool(t *testing.T, host *testenv.Host, wrapper []string, format string, args ...any) *xrocetest.Process {
	t.Helper()
	program := xrocetest.Binary(t)
	if len(wrapper) > 0 {
		program = install(t, program, "xroce")
	}
	command := slices.Concat(wrapper, []string{program}, strings.Fields(fmt.Sprintf(format, args...)))
	return xrocetest.Start(t, host.Namespace, command[0], command[1:]...)
}

// wantFailure requires that a program fails by itself, and says what the patterns match.
func wantFailure(t *testing.T, p *xrocetest.Process, patterns ...string) {
	t.Helper()
	if err := p.Wait(); err == nil || !strings.HasPrefix(err.Error(), "exit status 1\n") {
		t.Errorf("want status 1, got %v: %s", err, p.Stdout())
	}
	wantMatches(t, p.Stderr(), patterns...)
}

func interrupt(t *testing.T, p *xrocetest.Process) {
	t.Helper()
	check(t, p.Signal(os.Interrupt))
	check(t, p.Wait())
}

func wantFile(t *testing.T, path string, want []byte) {
	t.Helper()
	got, err := os.ReadFile(path)
	check(t, err)
	if !bytes.Equal(got, want) {
		t.Errorf("%s has %d bytes, which are not the %d that were sent", path, len(got), len(want))
	}
}

func TestPeerWithNothingAttached(t *testing.T) {
	t.Parallel()
	pair, dir := testenv.StartPair(t, testenv.Options{}), t.TempDir()
	check(t, errors.Join(os.Chmod(dir, 0o777), os.Chmod(filepath.Dir(dir), 0o755)))
	data, user := make([]byte, 300_001), asUser("4000")
	pattern.Seed(1).Fill(data)
	check(t, os.WriteFile(filepath.Join(dir, "data"), data, 0o644))
	// run returns what each end printed. The server ends by itself only if it expects messages.
	run := func(t *testing.T, ipv6 bool, server, client string) (served, asked string) {
		t.Helper()
		a, b := pair.A.IPv4, pair.B.IPv4
		if ipv6 {
			a, b = pair.A.IPv6, pair.B.IPv6
		}
		inDir := strings.NewReplacer("@", dir+"/").Replace
		s := startTool(t, pair.B, user, "peer %s --qpn 0xfffffe --peer-qpn 2 --peer-psn 0xfffff0 --psn 9 --address 0x1000 --rkey 0 %s", a, inDir(server))
		s.Await("ready: ")
		c := startTool(t, pair.A, user, "peer %s --qpn 2 --peer-qpn 0xfffffe --psn 0xfffff0 --peer-psn 9 --peer-address 0x1000 -u 16 %s", b, inDir(client))
		check(t, c.Wait())
		if strings.Contains(server, "--expect") {
			check(t, s.Wait())
		} else {
			interrupt(t, s)
		}
		return s.Stdout() + s.Stderr(), c.Stdout()
	}
	t.Run("write", func(t *testing.T) {
		served, _ := run(t, false, "--size 300001 --save @written", "--op write --file @data -w @trace")
		wantFile(t, filepath.Join(dir, "written"), data)
		wantMatches(t, served, `300001 bytes accepted`)
		first := parseLines[decode.Record](t, succeed(t, pair.A, "decode --json "+filepath.Join(dir, "trace")))[0]
		if *first.DestQPN != 0xfffffe || *first.PSN != 0xfffff0 || !*first.ICRCOK {
			t.Errorf("the capture starts with %+v", first)
		}
	})
	t.Run("read over IPv6", func(t *testing.T) {
		run(t, true, "--file @data -m 4096", "--op read -m 4096 --size 300001 --save @read")
		wantFile(t, filepath.Join(dir, "read"), data)
	})
	t.Run("more sends than receives", func(t *testing.T) {
		served, _ := run(t, false, "--receives 2 --expect 20 --save-messages @sent", "--op send --imm 0xabc -n 20 -s 5000 --file @data")
		wantFile(t, filepath.Join(dir, "sent"), bytes.Repeat(data[:5000], 20))
		wantMatches(t, served, `immediate 0xabc`, `20 messages received`)
	})
	t.Run("atomics", func(t *testing.T) {
		_, asked := run(t, false, "--pattern zero", "--op fetch-add --operand 5 -n 3")
		wantMatches(t, asked, `\A0x1000 held 0x0\n0x1000 held 0x5\n0x1000 held 0xa\n3 requests completed`)
	})
	for _, service := range []string{"UC", "UD"} {
		t.Run(service, func(t *testing.T) {
			run(t, false, "--expect 3 --verify --pattern bytes -c "+service, "--op send -n 3 -s 999 --pattern bytes -c "+service)
		})
	}
	t.Run("says what is wrong", func(t *testing.T) {
		for _, c := range []struct{ server, client, served, asked string }{
			{"", "--peer-qpn 0x12", `wrong QP number: the peer sends to QP 0x000012, but this is 0x000011`, `is up, but nothing comes from its QP 0x000012`},
			{"--peer-psn 500", "", `wrong PSN: the peer's first request had PSN 0, but this QP expects 500`, `wrong PSN: the peer expects 500, but this QP sends 0`},
			{"--rkey 7", "", `wrong R_Key: the peer uses 0x0, but the buffer has 0x7`, `remote access error`},
			{"--pattern zero", "--op read --verify", `ready`, `byte 7 of READ 1 is 0x00, and should be 0x04`},
		} {
			s := startTool(t, pair.B, nil, "peer %s --peer-qpn 0x11 %s", pair.A.IPv4, c.server)
			s.Await("ready: ")
			wantFailure(t, startTool(t, pair.A, nil, "peer %s --peer-qpn 0x11 --op write -s 8 --retries 3 -u 15 %s", pair.B.IPv4, c.client), c.asked)
			s.Await(c.served)
			_ = s.Kill() // it may have ended with its QP
			_ = s.Wait()
		}
	})
}

// A program's QP has no idea that its peer's numbers were chosen.
func TestPeerBesideAnAttachedDevice(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	xrocetest.AttachPair(t, pair)
	end, err := xrocetest.NewEnd(xrocetest.Open(t, pair.A), pair.A.IPv4)
	check(t, err)
	p := startTool(t, pair.B, nil, "peer %s --peer-qpn %d --peer-psn %d --address 0x8000 --rkey 0x42", pair.A.IPv4, end.Offer.QPN, end.Offer.PSN)
	p.Await("ready: ")
	check(t, end.Connect(xrocetest.Offer{
		Endpoint: verbs.Endpoint{Addr: pair.B.IPv4, QPN: defaultQPN, MTU: defaultPathMTU},
		Region:   verbs.Region{Addr: 0x8000, Key: 0x42, Len: defaultBufferSize},
	}))
	check(t, end.Transfer())
	interrupt(t, p)
	wantFailure(t, startTool(t, pair.A, nil, "peer %s --peer-qpn 2 --qpn %d", pair.B.IPv4, end.Offer.QPN), `is in the range of process \d+`)
	wantFailure(t, startTool(t, pair.A, nil, "peer %s --peer-qpn 2", pair.A.IPv4), `different network namespaces`)
}

func TestToolsRefuseBadInput(t *testing.T) {
	t.Parallel()
	host := testenv.StartPair(t, testenv.Options{MTU: 1500}).A
	for args, pattern := range map[string]string{
		"peer --peer-qpn 2":                                           `name one peer`,
		"peer 192.0.2.2":                                              `--peer-qpn`,
		"peer 192.0.2.2 --peer-qpn 1":                                 `from 2 to 0xfffffe`,
		"peer 192.0.2.2 --peer-qpn 2 -m 4096":                         `does not fit the link MTU`,
		"peer 192.0.2.2 --peer-qpn 2 -c UC --op read":                 `UC QP cannot`,
		"peer 192.0.2.2 --peer-qpn 2 --op write -s 2M":                `larger --size`,
		"peer 192.0.2.2 --peer-qpn 2 --local 192.0.2.77":              `not an address of this host`,
		"peer 192.0.2.2 --peer-qpn 2 --save /nonexistent/file":        `no such file`,
		"conform 192.0.2.2":                                           `give --perftest, --cm, or`,
		"conform 192.0.2.2 --perftest --reset true":                   `--reset is for`,
		"conform 192.0.2.2 --peer-qpn 2 --case nothing":               `no case matches`,
		"conform 192.0.2.2 --peer-qpn 2 --case gap-nak --reset false": `reset command .false.: exit status 1`,
		"ping 224.0.0.1":                                              `not the address of one host`,
	} {
		refuse(t, host, args, pattern)
	}
}
