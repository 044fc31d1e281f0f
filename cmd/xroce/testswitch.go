package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs/congestion"
)

const switchHelp = `Any flag of the switch puts the hosts on a switch in user space. Each sets the
port towards every host or, written as HOST=VALUE, towards one:

   xroce testenv up --hosts 9 --delay 10us --rate 1=1Gbit --ecn 1=20KB:200KB:10%`

// A portFlag is a setting of the switch's ports.
type portFlag struct {
	name, usage, example string
	set                  func(port *fabric.Port, text string) error
}

func newPortFlag[T any](name, usage, example string, parse func(string) (T, error), field func(*fabric.Port) *T) portFlag {
	return portFlag{name, usage, example, func(port *fabric.Port, text string) (err error) {
		*field(port), err = parse(text)
		return err
	}}
}

var portFlags = []portFlag{
	newPortFlag("rate", "`RATE` of a port, in bits per second", "1Gbit", parseBitRate,
		func(p *fabric.Port) *congestion.Rate { return &p.Rate }),
	newPortFlag("queue-limit", "`BYTES` that a port's queue holds, 2MiB unless set", "512KiB", parseByteCount,
		func(p *fabric.Port) *int { return &p.QueueLimit }),
	newPortFlag("ecn", "mark by queue depth, as `MIN[:MAX[:CHANCE]]`", "20KB:200KB:10%", parseECN,
		func(p *fabric.Port) *fabric.ECN { return &p.ECN }),
	newPortFlag("pfc", "pause a host by the bytes it has queued, as `XOFF[:XON]`", "64KiB:32KiB", parsePFC,
		func(p *fabric.Port) *fabric.PFC { return &p.PFC }),
	newPortFlag("delay", "one-way `TIME`", "500us", time.ParseDuration, func(p *fabric.Port) *time.Duration { return &p.Delay }),
	newPortFlag("routes", "parallel `ROUTES` to a port, each RATE:DELAY or dead, joined by +", "100Mbit:0s+100Mbit:2ms+dead", parseRoutes,
		func(p *fabric.Port) *[]fabric.Route { return &p.Routes }),
	newPortFlag("loss", "`CHANCE` that a frame is lost", "1%", parseChance, func(p *fabric.Port) *float64 { return &p.Loss }),
	newPortFlag("reorder", "`CHANCE` that a frame is held back", "1%", parseChance, func(p *fabric.Port) *float64 { return &p.Reorder }),
	newPortFlag("duplicate", "`CHANCE` that a frame comes twice", "1%", parseChance, func(p *fabric.Port) *float64 { return &p.Duplicate }),
	newPortFlag("corrupt", "`CHANCE` that a bit of a frame flips", "1%", parseChance, func(p *fabric.Port) *float64 { return &p.Corrupt }),
}

func switchFlags() []cli.Flag {
	const category = "switch"
	flags := []cli.Flag{
		&cli.BoolFlag{Name: "switch", Category: category, Usage: "use the switch, even with nothing set"},
		&cli.Uint64Flag{Name: "seed", Category: category, Usage: "start of the random numbers"},
	}
	for _, f := range portFlags {
		flags = append(flags, &cli.StringSliceFlag{Name: f.name, Category: category, Usage: f.usage + "; such as " + f.example})
	}
	return flags
}

func wantsSwitch(c *cli.Context) bool {
	return c.Bool("switch") || c.IsSet("seed") || slices.ContainsFunc(portFlags, func(f portFlag) bool { return c.IsSet(f.name) })
}

func switchConfig(c *cli.Context) (testenv.SwitchConfig, error) {
	hosts := c.Int("hosts")
	if hosts < 1 || hosts > testenv.MaxHosts {
		return testenv.SwitchConfig{}, fmt.Errorf("--hosts %d is out of range: use 1 to %d", hosts, testenv.MaxHosts)
	}
	config := testenv.SwitchConfig{Ports: make([]fabric.Port, hosts), Seed: c.Uint64("seed")}
	for _, f := range portFlags {
		// A setting for one host wins over one for all, whichever is typed first.
		settings := slices.Clone(c.StringSlice(f.name))
		slices.SortStableFunc(settings, func(a, b string) int { return strings.Count(a, "=") - strings.Count(b, "=") })
		for _, setting := range settings {
			if err := f.apply(config.Ports, setting); err != nil {
				return config, fmt.Errorf("--%s %q: %w", f.name, setting, err)
			}
		}
	}
	return config, nil
}

func (f portFlag) apply(ports []fabric.Port, setting string) error {
	if host, value, forOne := strings.Cut(setting, "="); forOne {
		n, err := strconv.Atoi(strings.TrimSpace(host))
		if err != nil || n < 1 || n > len(ports) {
			return fmt.Errorf("there is no such host; use 1 to %d, or raise --hosts", len(ports))
		}
		ports, setting = ports[n-1:n], value
	}
	for i := range ports {
		if f.set(&ports[i], strings.TrimSpace(setting)) != nil {
			return fmt.Errorf("the value is not understood; write it like %s", f.example)
		}
	}
	return nil
}

// parseBitRate takes 1G, 1Gbit, 1gbps and 1 Gbit/s alike.
func parseBitRate(text string) (congestion.Rate, error) {
	if strings.Contains(text, "B") && text != strings.ToUpper(text) || strings.HasSuffix(text, "B") {
		return 0, errors.New("bytes, not bits")
	}
	text = strings.TrimSuffix(strings.ToLower(text), "/s")
	for _, unit := range []string{"bps", "bits", "bit"} {
		text = strings.TrimSuffix(text, unit)
	}
	rate, err := humanize.ParseBytes(text)
	return congestion.Rate(rate), err
}

func parseByteCount(text string) (int, error) {
	bytes, err := humanize.ParseBytes(text)
	return int(min(bytes, 1<<62)), err
}

func parseChance(text string) (float64, error) {
	number, isPercent := strings.CutSuffix(text, "%")
	chance, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	if isPercent {
		chance /= 100
	}
	return chance, err
}

func parseECN(text string) (ecn fabric.ECN, err error) {
	low, rest, _ := strings.Cut(text, ":")
	high, chance, _ := strings.Cut(rest, ":")
	var errs [3]error
	ecn.Min, errs[0] = parseByteCount(low)
	ecn.Max, errs[1] = parseByteCount(cmp.Or(high, low))
	ecn.Probability, errs[2] = parseChance(cmp.Or(chance, "1"))
	return ecn, errors.Join(errs[:]...)
}

func parsePFC(text string) (pfc fabric.PFC, err error) {
	off, on, hasOn := strings.Cut(text, ":")
	if pfc.XOff, err = parseByteCount(off); err != nil || !hasOn {
		pfc.XOn = pfc.XOff / 2
		return pfc, err
	}
	pfc.XOn, err = parseByteCount(on)
	return pfc, err
}

func parseRoutes(text string) (routes []fabric.Route, err error) {
	for one := range strings.SplitSeq(text, "+") {
		route := fabric.Route{Dead: strings.TrimSpace(one) == "dead"}
		if rate, delay, _ := strings.Cut(one, ":"); !route.Dead {
			var rateErr, delayErr error
			route.Rate, rateErr = parseBitRate(strings.TrimSpace(rate))
			route.Delay, delayErr = time.ParseDuration(cmp.Or(strings.TrimSpace(delay), "0"))
			err = errors.Join(err, rateErr, delayErr)
		}
		routes = append(routes, route)
	}
	return routes, err
}

func testenvStats(c *cli.Context) error {
	status, err := testenv.AskSwitch()
	if errors.Is(err, testenv.ErrNoSwitch) {
		return fmt.Errorf("%w; start one with `xroce testenv up --switch`", err)
	}
	if err != nil {
		return err
	}
	if c.Bool("json") {
		return printJSON(c, status)
	}
	table := tabwriter.NewWriter(c.App.Writer, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "TOWARDS\tFRAMES\tBYTES\tQUEUE\tPEAK\tOVERFLOWS\tMARKED\tPAUSES\tLOST\tREORDERED\tDUPLICATED\tCORRUPTED")
	for i, s := range status.Stats {
		fmt.Fprintf(table, "%s\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\t%d\n", testenv.HostName(i+1),
			s.Frames, s.Bytes, s.Depth, s.PeakDepth, s.Overflows, s.Marked, s.Pauses, s.Lost, s.Reordered, s.Duplicated, s.Corrupted)
	}
	if err := table.Flush(); err != nil {
		return err
	}
	_, err = fmt.Fprintf(c.App.Writer, "\n%v\n", status.Accuracy)
	return err
}
