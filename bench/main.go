// Bench runs xroce and its peers in turn, prints the results, and writes their table
// into docs/performance.md, which describes the method. Run it with make bench.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/xroce/xroce/bench/report"
)

type options struct {
	only        []string
	rows        *regexp.Regexp
	rounds      int
	duration    time.Duration
	xroce, docs string
	list, dry   bool
	// guestResults is set in the copy of this program that runs in the guest.
	guestResults string
}

// Both ends of a Go case may spin in this process. With spare processors the kernel
// schedules the other goroutines, as it would between two processes.
const spareProcessors = 4

func main() {
	log.SetFlags(0)
	runtime.GOMAXPROCS(runtime.NumCPU() + spareProcessors)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	o, err := parseOptions()
	if err == nil {
		err = runSections(ctx, o)
	}
	stop()
	if err != nil {
		log.Fatalf("bench: %v", err)
	}
}

func parseOptions() (o options, err error) {
	var names []string
	for _, s := range sections {
		names = append(names, s.name)
	}
	only := flag.String("only", strings.Join(names, ","), "run these `sections`")
	rows := flag.String("rows", "", "run only the rows whose names, as -list prints them, match this `regexp`, in any case")
	flag.IntVar(&o.rounds, "rounds", 5, "take the median of this many rounds")
	flag.DurationVar(&o.duration, "time", 300*time.Millisecond, "how long each case runs in each round")
	flag.StringVar(&o.xroce, "xroce", "bin/xroce", "the `program` to measure")
	flag.StringVar(&o.docs, "docs", "docs", "the `folder` of performance.md")
	flag.BoolVar(&o.list, "list", false, "print the names of the rows, and run nothing")
	flag.BoolVar(&o.dry, "print-only", false, "print the results, and change no file")
	flag.StringVar(&o.guestResults, "guest-results", "", "used by the guest section, to return its results in this `file`")
	flag.Parse()
	if flag.NArg() > 0 || o.rounds < 1 || o.duration < time.Millisecond {
		return o, errors.New("give only flags, with -rounds of 1 or more and -time of 1ms or more; see -help")
	}
	o.only = strings.Fields(strings.ReplaceAll(*only, ",", " "))
	for _, name := range o.only {
		if !slices.Contains(names, name) {
			return o, fmt.Errorf("there is no section %q; choose from %s", name, strings.Join(names, ", "))
		}
	}
	if o.rows, err = regexp.Compile("(?i)" + *rows); err != nil {
		return o, fmt.Errorf("-rows: %w", err)
	}
	o.xroce, err = filepath.Abs(o.xroce)
	return o, err
}

func runSections(ctx context.Context, o options) error {
	page, err := report.OpenPage(o.docs)
	if err != nil {
		return err
	}
	var all report.Results
	matched := false
	for _, s := range sections {
		rows := slices.DeleteFunc(s.rows(), func(r row) bool { return !o.rows.MatchString(r.String()) })
		if !slices.Contains(o.only, s.name) || len(rows) == 0 {
			continue
		}
		matched = true
		if o.list {
			listRows(s.name, rows)
			continue
		}
		results, err := s.run(ctx, o, rows)
		if err != nil {
			return err
		}
		if o.guestResults != "" {
			return returnFromGuest(o.guestResults, results)
		}
		fmt.Println(results.Detail())
		all.Add(results)
		if !o.dry {
			if err := page.Save(allPlaces(), all); err != nil {
				return err
			}
		}
	}
	if !matched {
		return errors.New("no row matches; -list prints their names")
	}
	if !o.list {
		fmt.Print(all.Table())
	}
	return failures(all.Cases)
}

func failures(cases []report.Case) (err error) {
	for _, c := range cases {
		if c.Failure != "" {
			err = errors.Join(err, fmt.Errorf("%s failed: %s", c.Name, c.Failure))
		}
	}
	return err
}

func allPlaces() (places []report.Place) {
	for _, s := range sections {
		for _, r := range s.rows() {
			places = append(places, r.Place)
		}
	}
	return places
}

func listRows(section string, rows []row) {
	for _, r := range rows {
		fmt.Printf("%-6s %s\n", section, r)
	}
}
