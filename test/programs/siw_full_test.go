//go:build full

package programs

import (
	"context"
	"flag"
	"net/netip"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

var siwRounds = flag.Int("siw-rounds", 1, "run each program against SoftiWARP so many times in a row")

// softiWARP is a user of xroce and a guest with siw, on one bridge.
type softiWARP struct {
	iwarpUser
	guest *guest.Guest
	// guestWithin comes before each of the guest's programs.
	guestWithin string
}

func startSoftiWARP(t *testing.T, mtu int) softiWARP {
	t.Helper()
	bridge := testenv.StartBridge(t, 1, testenv.Options{MTU: mtu})
	g := guest.Boot(t, guest.Options{Bridge: bridge, SoftiWARP: true, Lifetime: time.Hour})
	// The emulator can then reuse its translation of a program from one run to the next.
	rig.Must(g.Run(t.Context(), "echo 0 >/proc/sys/kernel/randomize_va_space"))
	return softiWARP{iwarpUser: iwarpUser{Host: bridge.Hosts[0]}, guest: g}
}

func (s softiWARP) asClient(t *testing.T, e exchange) {
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	const listens = `until [[ $(</proc/net/tcp)$(</proc/net/tcp6) == *" 0A "* ]]; do sleep 0.03; done; echo now listening`
	server := rig.Must(s.guest.Start("(" + listens + ") & " + s.guestWithin + e.server))
	defer server.Kill()
	if err := server.Await(ctx, "now listening"); err != nil {
		t.Fatal(err)
	}
	client := s.start(t, e.client)
	if err := client.Wait(); err != nil {
		t.Fatal(err, server.Result())
	}
	requireMatch(t, e.want, client.Stdout())
	if _, err := server.Wait(ctx); err != nil {
		t.Fatal(err)
	}
}

func (s softiWARP) asServer(t *testing.T, e exchange) {
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	server := s.serve(t, e.server)
	client, err := s.guest.Run(ctx, s.guestWithin+e.client)
	if err != nil {
		t.Fatal(err, server.Stdout(), server.Stderr())
	}
	requireMatch(t, e.want, client.Stdout)
	if err := server.Wait(); err != nil {
		t.Fatal(err)
	}
}

func (s softiWARP) exchange(t *testing.T, variant string, ipv6 bool, exchanges ...exchange) {
	own, theirs := s.IPv4, s.guest.IPv4
	if ipv6 {
		own, theirs = s.IPv6, s.guest.IPv6
	}
	for _, e := range exchanges {
		repeat := func(role string, run func(*testing.T, exchange), server netip.Addr) {
			t.Run(strings.Fields(e.client)[0]+","+variant+","+role, func(t *testing.T) {
				for range *siwRounds {
					run(t, e.fill(server))
				}
			})
		}
		repeat("client", s.asClient, theirs)
		repeat("server", s.asServer, own)
	}
}

// iwarpPrograms are those that siw runs too. The first three can use IPv6.
func iwarpPrograms() []exchange {
	const job = "fio --name=job --ioengine=rdma --port=PORT --bs=64k --size=1m --iodepth=4"
	return append([]exchange{oddPing, ucmatose, oddStream, {
		server: job + " --rw=read", client: job + " --rw=write --thinktime=40ms --hostname=SERVER --verb=write", want: `(?s)err= 0.*io=1024KiB`,
	}}, iwarpPerftests("")...)
}

func iwarpPerftests(flags string) (all []exchange) {
	for _, tool := range perftestTools {
		if !strings.HasPrefix(tool, "atomic") {
			all = append(all, perftest(tool, "-R -n 20 "+flags, `\d+`))
		}
	}
	return all
}

func TestIWARPProgramsAtBothEnds(t *testing.T) {
	client, server := startIWARPPair(t)
	for _, e := range iwarpPrograms()[3:] {
		t.Run(e.name(), func(t *testing.T) { converse(t, client, server, server.IPv4, e) })
	}
}

func TestWithSoftiWARP(t *testing.T) {
	s := startSoftiWARP(t, 1500)
	s.exchange(t, "IPv4", false, iwarpPrograms()...)
	s.exchange(t, "IPv6", true, iwarpPrograms()[:3]...)
	// Padded trailers fall at every place in a segment, and siw must find each CRC right.
	s.exchange(t, "odd", false, perftest("write_bw", "-R -n 2000 -s 1001", "1001"), perftest("read_bw", "-R -n 300 -s 4321", "4321"))
	s.flags = "--no-crc"
	s.exchange(t, "no-CRC", false, oddPing)

	// Debian 12's perftest has no IPv6 for the CM, and no version of fio has.
	s.flags, s.within = "", inDistribution
	s.guestWithin = "DISTRIBUTION=" + useDistribution(t, "debian-13") + " " + inDistribution
	s.exchange(t, "IPv6", true, iwarpPerftests("--ipv6-addr")...)
}
