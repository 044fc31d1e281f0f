package main

import (
	"os/exec"
	"strings"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
)

func TestCompletion(t *testing.T) {
	const script = `source <("$0" completion)
		COMP_WORDS=(xroce "$@") COMP_CWORD=$#
		_xroce
		echo "${COMPREPLY[*]}"`
	for typed, want := range map[string]string{
		"sta":              "status stats",
		"testenv u":        "up",
		"attach lo --fo":   "--foreground",
		"capture -c 3 --q": "--qp",
		"capture -w l":     "", // a file, which bash completes
		"run -- false x":   "",
	} {
		out, err := exec.CommandContext(t.Context(), "bash", append([]string{"-c", script, xrocetest.Binary(t)}, strings.Fields(typed)...)...).CombinedOutput()
		if got := strings.TrimSpace(string(out)); got != want || err != nil {
			t.Errorf("xroce %s: got %q (%v), want %q", typed, got, err, want)
		}
	}
}
