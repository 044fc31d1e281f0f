package programs

import (
	"fmt"
	"testing"
)

// ucxExchanges name their transports, which turns TCP off.
func ucxExchanges(flags string) []exchange {
	run := func(transports, both, test string) exchange {
		command := fmt.Sprintf("env UCX_TLS=%s ucx_perftest -p PORT %s %s", transports, flags, both)
		return exchange{command, fmt.Sprintf("%s SERVER -w 5 -n %d %s", command, rounds, test), fmt.Sprint(`^Final: +`, rounds, ` `), rounds}
	}
	return []exchange{
		run("rc_verbs", "-x rc_verbs -d xroce_xr0:1", "-t am_lat"),
		run("rc_verbs", "-x rc_verbs -d xroce_xr0:1", "-t put_bw -D zcopy -s 65536"),
		run("ud_verbs", "-x ud_verbs -d xroce_xr0:1", "-t am_lat"),
		run("rc_verbs,ud_verbs", "", "-t tag_bw -s 300000"),
		run("ud_verbs", "", "-t tag_lat -s 10000"),
	}
}

func TestUCX(t *testing.T) { startLab(t).exchange(t, ucxExchanges("")...) }

func TestLibfabric(t *testing.T) {
	l := startLab(t)
	for _, endpoint := range []string{"msg -S 100000", "dgram -S 1000"} {
		command := fmt.Sprintf("fi_pingpong -p verbs -c -I %d -e %s", rounds, endpoint)
		l.exchange(t, exchange{command + " -B PORT", command + " -P PORT SERVER", fmt.Sprintf(`^\S+ +%d +=%[1]d `, rounds), 2 * rounds})
	}
}
