// Congestion measures congestion control, rate limits and recovery from loss
// between real namespaces, across the test switch. It prints its tables, puts them
// in docs/congestion.md, and draws rates and queue depths beside it as SVG. It needs
// root, and a quiet machine.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strings"
)

var (
	docs    = flag.String("docs", "docs", "the directory of congestion.md, and for its charts")
	program = flag.String("xroce", "bin/xroce", "the xroce program")
	only    = flag.String("only", "", "parts to run, of incast,churn,rivals,paths,routes,stock,limit,loss,overhead,crowd")
)

type part struct {
	name string
	run  func(*lab, *table) error
}

var parts = []part{
	{"incast", incast}, {"churn", churn}, {"rivals", rivals}, {"paths", paths},
	{"routes", routes}, {"stock", stock}, {"limit", limit}, {"loss", loss}, {"overhead", overhead}, {"crowd", crowd},
}

func main() {
	flag.Parse()
	// The switch and the devices' background goroutines must never wait for the
	// Go scheduler, while the applications spin.
	runtime.GOMAXPROCS(max(runtime.NumCPU(), 2*hosts))
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "congestion:", err)
		os.Exit(1)
	}
}

func run() (err error) {
	chosen := parts
	if *only != "" {
		chosen = nil
		for name := range strings.SplitSeq(*only, ",") {
			i := slices.IndexFunc(parts, func(p part) bool { return p.name == strings.TrimSpace(name) })
			if i < 0 {
				return fmt.Errorf("there is no part called %q; see -help", name)
			}
			chosen = append(chosen, parts[i])
		}
	}
	for _, p := range chosen {
		if _, _, err := findBlock(p.name); err != nil {
			return err
		}
	}
	l, err := newLab()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.close()) }()
	for _, p := range chosen {
		fmt.Printf("\n## %s\n\n", p.name)
		var t table
		if err := p.run(l, &t); err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
		if err := t.save(p.name); err != nil {
			return err
		}
	}
	fmt.Printf("\nThe switch: %v.\n", l.Accuracy())
	return nil
}
