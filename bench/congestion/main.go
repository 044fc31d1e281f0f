// Congestion measures congestion control, rate limits and recovery from loss
// between real namespaces, across the test switch. It prints Markdown tables, and
// draws rates and queue depths as SVG. It needs root, and a quiet machine.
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
	charts  = flag.String("charts", ".", "directory for the SVG files")
	program = flag.String("xroce", "bin/xroce", "the xroce program")
	only    = flag.String("only", "", "parts to run, of incast,churn,limit,loss,overhead")
)

type part struct {
	name string
	run  func(*lab) error
}

var parts = []part{{"incast", incast}, {"churn", churn}, {"limit", limit}, {"loss", loss}, {"overhead", overhead}}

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
	l, err := newLab()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, l.close()) }()
	for _, p := range chosen {
		if err := p.run(l); err != nil {
			return fmt.Errorf("%s: %w", p.name, err)
		}
	}
	fmt.Printf("\nThe switch: %v.\n", l.Accuracy())
	return nil
}

func printHeading(title string, columns ...string) {
	fmt.Printf("\n## %s\n\n", title)
	printRow(columns...)
	fmt.Println(strings.Repeat("|---", len(columns)) + "|")
}

func printRow(cells ...string) { fmt.Println("|", strings.Join(cells, " | "), "|") }
