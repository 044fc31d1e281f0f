package programs

import (
	"fmt"
	"testing"
)

func TestUCX(t *testing.T) {
	l := startLab(t)
	run := func(transports, flags string) exchange {
		command := "env UCX_TLS=" + transports + " ucx_perftest -p PORT"
		return exchange{command, fmt.Sprintf("%s SERVER -w 5 -n %d %s", command, rounds, flags), fmt.Sprint(`^Final: +`, rounds, ` `), rounds}
	}
	l.exchange(t,
		run("rc_verbs", "-x rc_verbs -d xroce_xr0:1 -t am_lat"),
		run("rc_verbs", "-x rc_verbs -d xroce_xr0:1 -t put_bw -D zcopy -s 65536"),
		run("ud_verbs", "-x ud_verbs -d xroce_xr0:1 -t am_lat"),
		run("rc_verbs,ud_verbs", "-t tag_bw -s 300000"),
		run("ud_verbs", "-t tag_lat -s 10000"),
	)
}

func TestLibfabric(t *testing.T) {
	l := startLab(t)
	for _, endpoint := range []string{"msg -S 100000", "dgram -S 1000"} {
		command := fmt.Sprintf("fi_pingpong -p verbs -c -I %d -e %s", rounds, endpoint)
		l.exchange(t, exchange{command + " -B PORT", command + " -P PORT SERVER", fmt.Sprintf(`^\S+ +%d +=%[1]d `, rounds), 2 * rounds})
	}
}
