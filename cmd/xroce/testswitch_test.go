package main

import (
	"reflect"
	"strings"
	"testing"
	"time"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/fabric"
)

func parseSwitchLine(line string) (config testenv.SwitchConfig, err error) {
	app := cli.App{
		Flags: append(switchFlags(), &cli.IntFlag{Name: "hosts", Value: 2}),
		Action: func(c *cli.Context) (err error) {
			config, err = switchConfig(c)
			return err
		},
	}
	err = app.Run(strings.Fields("up " + line))
	return config, err
}

func TestSwitchFlags(t *testing.T) {
	both := func(p fabric.Port) []fabric.Port { return []fabric.Port{p, p} }
	for line, want := range map[string][]fabric.Port{
		"--rate 2=1.5G --rate 100mbit":        {{Rate: 100e6}, {Rate: 1.5e9}},
		"--rate 1=1Gbit/s,2=10Mbps":           {{Rate: 1e9}, {Rate: 10e6}},
		"--queue-limit 1MiB --delay 1=500us":  {{QueueLimit: 1 << 20, Delay: 500 * time.Microsecond}, {QueueLimit: 1 << 20}},
		"--ecn 5KB:200KB:1%":                  both(fabric.Port{ECN: fabric.ECN{Min: 5000, Max: 200000, Probability: 0.01}}),
		"--routes 1G:2ms+dead+5M":             both(fabric.Port{Routes: []fabric.Route{{Rate: 1e9, Delay: 2 * time.Millisecond}, {Dead: true}, {Rate: 5e6}}}),
		"--ecn 64KiB":                         both(fabric.Port{ECN: fabric.ECN{Min: 65536, Max: 65536, Probability: 1}}),
		"--pfc 1=64k --pfc 2=9k:1k":           {{PFC: fabric.PFC{XOff: 64000, XOn: 32000}}, {PFC: fabric.PFC{XOff: 9000, XOn: 1000}}},
		"--loss 50% --reorder .1 --corrupt 1": both(fabric.Port{Faults: fabric.Faults{Loss: 0.5, Reorder: 0.1, Corrupt: 1}}),
	} {
		if config, err := parseSwitchLine(line); err != nil || !reflect.DeepEqual(config.Ports, want) {
			t.Errorf("%s gave %+v, %v", line, config.Ports, err)
		}
	}
	for line, want := range map[string]string{
		"--rate 1GB/s": "like 1Gbit",
		"--rate 3=1G":  "use 1 to 2",
		"--delay 5":    "like 500us",
		"--ecn 1:2:x":  "like 20KB:200KB:10%",
		"--hosts -1":   "use 1 to 250",
	} {
		if _, err := parseSwitchLine(line); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, want %q", line, err, want)
		}
	}
}
