package conform

import (
	"encoding/xml"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/xroce/xroce/cmd/xroce/rawport"
)

// Row returns the result as a line of a table, with a further line for each explanation.
func (r *Result) Row() string {
	const indent = "\n                                "
	verdict := string(r.Verdict)
	if r.Verdict == Fail {
		verdict = strings.ToUpper(verdict)
	}
	row := fmt.Sprintf("%-4s  %-24s  %s", verdict, r.Case, r.Rule)
	if r.Detail != "" {
		row += indent + r.Detail
	}
	if r.Capture != "" {
		row += indent + "see `xroce decode " + r.Capture + "`"
	}
	return row
}

// WriteFrames writes the case's packets as pcap.
func (r *Result) WriteFrames(w io.Writer) error {
	trace := rawport.NewTrace(w)
	slices.SortStableFunc(r.Frames, func(a, b Frame) int { return a.At.Compare(b.At) })
	for _, f := range r.Frames {
		trace.Add(f.Bytes, f.At)
	}
	return trace.Flush()
}

// Count returns how many results have a verdict.
func Count(results []Result, verdict Verdict) (n int) {
	for i := range results {
		if results[i].Verdict == verdict {
			n++
		}
	}
	return n
}

type junitSuite struct {
	XMLName  xml.Name    `xml:"testsuite"`
	Name     string      `xml:"name,attr"`
	Tests    int         `xml:"tests,attr"`
	Failures int         `xml:"failures,attr"`
	Skipped  int         `xml:"skipped,attr"`
	Cases    []junitCase `xml:"testcase"`
}

type junitCase struct {
	Name    string        `xml:"name,attr"`
	Class   string        `xml:"classname,attr"`
	Seconds string        `xml:"time,attr"`
	Failure *junitMessage `xml:"failure"`
	Skipped *junitMessage `xml:"skipped"`
	Rule    string        `xml:"system-out"`
}

type junitMessage struct {
	Message string `xml:"message,attr"`
	Text    string `xml:",chardata"`
}

// WriteJUnit writes the results as one test suite.
func WriteJUnit(w io.Writer, results []Result) error {
	const name = "xroce conform"
	suite := junitSuite{Name: name, Tests: len(results), Failures: Count(results, Fail), Skipped: Count(results, Skip)}
	for _, r := range results {
		c := junitCase{Name: r.Case, Class: name, Seconds: fmt.Sprintf("%.3f", r.Took.Seconds()), Rule: r.Rule}
		switch r.Verdict {
		case Fail:
			c.Failure = &junitMessage{r.Detail, r.Capture}
		case Skip:
			c.Skipped = &junitMessage{Message: r.Detail}
		case Pass:
		}
		suite.Cases = append(suite.Cases, c)
	}
	text, err := xml.MarshalIndent(suite, "", "  ")
	if err == nil {
		_, err = fmt.Fprintf(w, "%s%s\n", xml.Header, text)
	}
	return err
}
