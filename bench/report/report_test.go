package report

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func caseOf(m Metric, values ...float64) *Case {
	c := &Case{Name: "case"}
	for _, v := range values {
		c.Samples = append(c.Samples, Sample{Figures: map[Metric]float64{m: v}})
	}
	return c
}

func TestRatiosAreTakenRoundByRound(t *testing.T) {
	for metric, want := range map[Metric]spread{Rate: {0.5, 0.25, 1}, Mean: {2, 1, 4}} {
		r := Row{Metric: metric, Subject: caseOf(metric, 1, 4, 2), Peer: caseOf(metric, 4, 8, 2)}
		if got := r.ratio(); got != want {
			t.Errorf("%s: got %v, want %v", metric, got, want)
		}
	}
}

func TestVerdicts(t *testing.T) {
	r := Results{Rows: []Row{{Metric: Rate, Subject: caseOf(Rate, 9), Peer: caseOf(Rate, 3), Target: Target{Floor: 3, Goal: 4}}}}
	if got := r.Table(); !strings.Contains(got, "3 met") || !strings.Contains(got, "4 missed") {
		t.Errorf("a ratio of 3 gives:\n%s", got)
	}
	r.Rows[0].Peer.Failure = "it crashed"
	if got := r.Table(); !strings.Contains(got, "failed") || strings.Contains(got, "met") {
		t.Errorf("a failed peer gives:\n%s", got)
	}
}

func TestSaveMergesIntoThePage(t *testing.T) {
	docs := t.TempDir()
	path := filepath.Join(docs, pageName)
	if err := os.WriteFile(path, []byte("before\n"+blockBegin+blockEnd+"\nafter\n"), 0o600); err != nil {
		t.Fatal(err)
	}
	places := []Place{{"Setting", "work, kept"}, {"Setting", "work"}}
	for i, rows := range [][]Place{places, places, places[1:]} {
		results := Results{Runs: []string{"run " + number(float64(i+1))}}
		for _, place := range rows {
			results.Rows = append(results.Rows, Row{Place: place, Metric: Rate, Subject: caseOf(Rate, float64(101+i)), Target: Target{Floor: 7}})
		}
		page, err := OpenPage(docs)
		if err != nil {
			t.Fatal(err)
		}
		if err := page.Save(places, results); err != nil {
			t.Fatal(err)
		}
	}
	text, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	for part, want := range map[string]int{
		"before\n": 1, "\nafter\n": 1, "run 1": 0, "run 2": 1, "run 3": 1, "101/s": 0, "kept | 102/s": 1, "work | 103/s": 1, "7": 0,
	} {
		if got := strings.Count(string(text), part); got != want {
			t.Errorf("%q occurs %d times, want %d, in:\n%s", part, got, want, text)
		}
	}
}
