package conform

import (
	"bytes"
	"encoding/xml"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/cmd/xroce/decode"
)

func runOnModel(t *testing.T, c Case, flaw string) Result {
	t.Helper()
	m := &model{flaw: flaw, now: time.Unix(1, 0)}
	tester := Tester{Setup: m, Link: m, Wait: time.Second, Silence: 100 * time.Millisecond}
	result, err := tester.Run(t.Context(), &c)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func TestEachCaseFailsJustWhenItsRuleIsBroken(t *testing.T) {
	names := map[string]bool{}
	for _, c := range Cases() {
		if names[c.Name] || !strings.Contains(c.Rule, "(IBA ") && !strings.Contains(c.Rule, "(RoCEv2 ") {
			t.Errorf("%s is listed twice, or names no clause", c.Name)
		}
		names[c.Name] = true
		if r := runOnModel(t, c, ""); r.Verdict != Pass {
			t.Errorf("a sound device got\n%s", r.Row())
		}
		r := runOnModel(t, c, c.Name)
		if r.Verdict != Fail || r.Detail == "" {
			t.Errorf("a device that breaks the rule got\n%s", r.Row())
		}
	}
	if len(names) < 40 {
		t.Errorf("there are only %d cases", len(names))
	}
}

func TestAFailureIsReportedWithItsPackets(t *testing.T) {
	c := Cases()[0]
	failed := runOnModel(t, c, c.Name)
	var capture, report bytes.Buffer
	if err := failed.WriteFrames(&capture); err != nil {
		t.Fatal(err)
	}
	decoder, err := decode.New(&capture)
	for err == nil {
		_, err = decoder.Next()
	}
	// Two requests are accepted, and the third draws the wrong NAK.
	if got := decoder.Summary().RoCEFrames; got < 6 {
		t.Errorf("the capture has %d packets", got)
	}

	if err := WriteJUnit(&report, []Result{runOnModel(t, c, ""), failed, {Case: "<x>", Verdict: Skip, Detail: "a & b"}}); err != nil {
		t.Fatal(err)
	}
	var suite junitSuite
	if err := xml.Unmarshal(report.Bytes(), &suite); err != nil {
		t.Fatal(err)
	}
	if suite.Tests != 3 || suite.Failures != 1 || suite.Skipped != 1 || suite.Cases[0].Failure != nil ||
		suite.Cases[1].Failure.Message != failed.Detail || suite.Cases[2].Skipped.Message != "a & b" {
		t.Errorf("got\n%s", &report)
	}
}

func TestTheResetCommand(t *testing.T) {
	for command, want := range map[string]string{
		"true":                       "",
		"echo ready; sleep 600":      "",
		"echo ready; exit 1":         "",
		"echo no board >&2; exit 3":  "exit status 3: no board",
		"echo already gone; exit 1;": "exit status 1: already gone",
	} {
		stop, err := runReset(t.Context(), command)
		if err == nil {
			stop()
		}
		if (err == nil) != (want == "") || err != nil && !strings.HasSuffix(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", command, err, want)
		}
	}
}
