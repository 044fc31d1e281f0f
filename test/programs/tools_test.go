package programs

import (
	"fmt"
	"regexp"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
)

// Two ends that spin take milliseconds for a round on busy cores, so rounds are few.
const rounds = 50

func TestDeviceTools(t *testing.T) {
	n := startLab(t).client
	requireMatch(t, `xroce_xr0\s+[0-9a-f]{16}`, n.run(t, "ibv_devices"))
	n.requireDeviceInfo(t, n.run(t, "ibv_devinfo -v"))
}

func (n node) requireDeviceInfo(t *testing.T, info string) {
	t.Helper()
	for _, want := range []string{
		`state:\s+PORT_ACTIVE`, `active_mtu:\s+4096`, `link_layer:\s+Ethernet`,
		`GID\[ +0\]:\s+::ffff:` + regexp.QuoteMeta(n.IPv4.String()) + `, RoCE v2`,
	} {
		requireMatch(t, want, info)
	}
}

func TestPingpong(t *testing.T) {
	l := startLab(t)
	for _, service := range []string{"rc", "uc", "ud", "srq", "xsrq"} {
		want, check := fmt.Sprint("^", rounds, " iters in"), " -c"
		if service == "xsrq" { // whose -c is something else
			want, check = "^success", ""
		}
		for _, events := range []string{"", " -e"} {
			l.exchange(t, symmetric(fmt.Sprintf("ibv_%s_pingpong -p PORT -g 0 -n %d%s%s", service, rounds, check, events), want, rounds))
		}
	}
	// These use ibv_wr_*, an extended CQ, on-demand paging, device memory and IPv6.
	l.exchange(t,
		symmetric(fmt.Sprint("ibv_rc_pingpong -p PORT -g 0 -c -O -P -o -n ", rounds), fmt.Sprint("^", rounds, " iters in"), rounds),
		symmetric(fmt.Sprint("ibv_rc_pingpong -p PORT -g 0 -c -j -n ", rounds), fmt.Sprint("^", rounds, " iters in"), rounds),
		symmetric(fmt.Sprint("ibv_rc_pingpong -p PORT -g 0 -c -N -t -o -n ", rounds), "^Average receive completion clock cycles", rounds),
		exchange{"rping -s -V -C 5 -a ::", "rping -c -V -v -C 5 -a " + l.server.IPv6.String(), "rdma-ping-4: ", 20},
	)
}

var perftestTools = []string{"write_lat", "read_lat", "send_lat", "atomic_lat", "write_bw", "read_bw", "send_bw", "atomic_bw"}

// perftest returns a run of one tool, whose last row must be for a size.
func perftest(tool, flags, size string) exchange {
	return symmetric(fmt.Sprintf("ib_%s -p PORT -F %s", tool, flags), `^ `+size+` +[1-9]\d* +[\d.]+`, 5)
}

func TestPerftest(t *testing.T) {
	l, count := startLab(t), fmt.Sprint("-n ", rounds)
	for _, tool := range perftestTools {
		l.exchange(t, perftest(tool, count, `\d+`))
	}
	l.exchange(t,
		perftest("write_bw", count+" -R", "65536"),
		perftest("read_bw", count+" -b -q 16", "65536"),
		perftest("write_lat", count+" -c UC", "2"),
		perftest("send_lat", count+" -c UD -R", "2"),
	)
}

func TestRDMACMTools(t *testing.T) {
	l := startLab(t)
	l.exchange(t,
		exchange{"rping -s -V -C 20 -p PORT", "rping -c -V -v -C 20 -p PORT -a SERVER", "rdma-ping-19: ", 80},
		exchange{"rping -s -V -C 20 -q -p PORT", "rping -c -V -v -C 20 -q -p PORT -a SERVER", "rdma-ping-19: ", 80},
		exchange{"ucmatose -p PORT", "ucmatose -p PORT -s SERVER", "^return status 0", 20},
		exchange{"ucmatose -p PORT -c 8 -m -t 32", "ucmatose -p PORT -c 8 -m -t 32 -s SERVER", "^return status 0", 160},
		exchange{"udaddy -p 0x111", "udaddy -p 0x111 -s SERVER", "^return status 0", 20},
		exchange{"rdma_server -p PORT", "rdma_client -p PORT -s SERVER", "^rdma_client: end 0", 2},
		exchange{"rdma_xserver -p PORT -c x", "rdma_xclient -p PORT -c x -s SERVER", "^rdma_xclient: end 0", 1},
	)
	t.Run("rping to a closed port", func(t *testing.T) {
		p := l.client.start(t, "rping -c -p 9 -a "+l.server.IPv4.String())
		waitStatus(t, p)
		requireMatch(t, "RDMA_CM_EVENT_REJECTED, error 8", p.Stderr())
	})
	t.Run("mckey", func(t *testing.T) {
		const group = "mckey -m 239.1.2.3 -C 10 -b "
		for _, n := range []node{l.client, l.server} {
			xrocetest.IP(t, n.Namespace, "route add 224.0.0.0/4 dev "+n.Interface)
		}
		check := l.crossing(t, 10)
		receiver := l.server.start(t, "stdbuf -oL "+group+l.server.IPv4.String())
		receiver.Await("joined")
		requireMatch(t, "^return status 0", l.client.run(t, group+l.client.IPv4.String()+" -s"))
		if err := receiver.Wait(); err != nil {
			t.Fatal(err)
		}
		check()
	})
}

// qperf forks for each test, before it uses the device.
// qperf's server gives out each port before it listens there, so on busy cores its
// client can come too soon. Any device then rejects it.
func TestQperf(t *testing.T) {
	for tries := 5; ; tries-- {
		l := startLab(t)
		server, check := l.server.serve(t, "qperf"), l.crossing(t, 10)
		client := l.client.start(t, fmt.Sprint("qperf ", l.server.IPv4, " -cm1 -t 1 rc_bw rc_lat rc_rdma_write_poll_lat quit"))
		err := client.Wait()
		if err != nil && tries > 1 && strings.Contains(client.Stderr(), "nothing listens on that port") {
			t.Log("the client came too soon")
			continue
		}
		if err != nil {
			t.Fatalf("client: %v\nserver: %s%s", err, server.Stdout(), server.Stderr())
		}
		if err := server.Wait(); err != nil {
			t.Fatalf("server: %v", err)
		}
		requireMatch(t, `(?s)bw += +[1-9].*latency += +[1-9].*latency += +[1-9]`, client.Stdout())
		check()
		return
	}
}

// fio returns a run of its rdma engine. That allows no RNR retry, and counts on the
// server to post its receives within half a second. For WRITE and READ the only one
// is for the last message, so thinking gives a busy server longer.
func fio(verb string) exchange {
	const job = "fio --name=job --ioengine=rdma --port=PORT --bs=64k --size=4m"
	return exchange{
		job + " --rw=read --iodepth=64", job + " --rw=write --iodepth=4 --thinktime=40ms --hostname=SERVER --verb=" + verb,
		`(?s)err= 0.*io=4096KiB`, 64,
	}
}

func TestFio(t *testing.T) { startLab(t).exchange(t, fio("write")) }
