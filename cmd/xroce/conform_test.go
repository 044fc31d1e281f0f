package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/xroce/xroce/cmd/xroce/conform"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

const (
	bufferFlags     = "--address 0x10000 --rkey 0x1234 --size 64K"
	peerBufferFlags = "--peer-address 0x10000 --peer-rkey 0x1234 --peer-size 64K"
)

// conformByNumbers tests xroce peer on B, which is started again for each case.
func conformByNumbers(t *testing.T, pair *testenv.Pair, flags string) []conform.Result {
	t.Helper()
	reset := fmt.Sprintf("nsenter --net=%s %s peer %s --qpn 0x22 --peer-qpn 0x11 -u 16 %s --psn {psn} --peer-psn {psn} --access {access} "+
		"--receives {receives} --receive-size {receive-size} --op {op} --length {length} --retries {retries} --rnr-retries {retries}",
		pair.B.Path(), xrocetest.Binary(t), pair.A.IPv4, bufferFlags)
	args := strings.Fields(fmt.Sprintf("conform %s --peer-qpn 0x22 %s --json --wait 20 --captures %s %s", pair.B.IPv4, peerBufferFlags, t.TempDir(), flags))
	out, _ := pair.A.Command(t.Context(), xrocetest.Binary(t), append(args, "--reset", reset)...).Output() // the results say more
	results := parseLines[conform.Result](t, string(out))
	for _, r := range results {
		if r.Verdict != conform.Pass {
			t.Error(r.Row())
		}
	}
	return results
}

func TestConformWithAResetCommand(t *testing.T) {
	t.Parallel()
	pair := testenv.StartPair(t, testenv.Options{})
	xrocetest.Attach(t, pair.A, xrocetest.Config(t, pair.A))
	if results := conformByNumbers(t, pair, "--case *-wrap --case bad-icrc --case cnp-for-mark --case rnr-send --case read-no-right --case requester-goes-back"); len(results) != 7 {
		t.Errorf("got %+v", results)
	}
}

func TestConformOnOneQP(t *testing.T) {
	t.Parallel()
	pair, dir := testenv.StartPair(t, testenv.Options{}), t.TempDir()
	check(t, os.Chmod(dir, 0o777))
	// The device is said to keep no receives, but does.
	startTool(t, pair.B, nil, "peer %s --peer-qpn 0x11 %s", pair.A.IPv6, bufferFlags).Await("ready: ")
	tester := startTool(t, pair.A, asUser("4000"), "conform %s --peer-qpn 0x11 %s --wait 20 --captures %s --junit %[3]s/junit.xml "+
		"--case gap-nak --case rnr-send --case fetch-add --case *-bad-key --case requester-send", pair.B.IPv6, peerBufferFlags, dir)
	wantFailure(t, tester, `\Axroce: 3 passed, 1 failed, 3 skipped\n\z`)
	wantMatches(t, tester.Stdout(), `^pass +gap-nak +A request after a gap.*IBA`, `^FAIL +rnr-send .*\n +want an RNR NAK with PSN 1, but got RC Acknowledge`,
		`^pass +fetch-add`, `^pass +write-bad-key`, `^skip +read-bad-key .*\n +an earlier case has ended the QP`, `^skip +requester-send .*\n.*{op}`)
	wantMatches(t, succeed(t, pair.A, "decode "+filepath.Join(dir, "rnr-send.pcap")), `RC SEND Only`, `RC Acknowledge`)
	junit, err := os.ReadFile(filepath.Join(dir, "junit.xml"))
	check(t, err)
	wantMatches(t, string(junit), `tests="7" failures="1" skipped="3"`)
}
