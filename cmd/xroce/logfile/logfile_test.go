package logfile

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const name = "net1-if2.log"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, dir, name string) *Log {
	t.Helper()
	log, err := openIn(dir, name)
	check(t, err)
	return log
}

func TestLogKeepsItsNewestLines(t *testing.T) {
	log := open(t, filepath.Join(t.TempDir(), "logs"), name)
	defer log.Close()
	filler := strings.Repeat("x", 1000)
	for i := range 3000 {
		_, err := fmt.Fprintln(log, "line", i, filler)
		check(t, err)
	}
	text, err := os.ReadFile(log.File().Name())
	check(t, err)
	if len(text) > maxSize || len(text) < maxSize/4 {
		t.Errorf("the log has %d bytes", len(text))
	}
	if !strings.HasPrefix(string(text), "line ") || !strings.HasSuffix(string(text), "line 2999 "+filler+"\n") {
		t.Error("the log does not run from the start of a line to the end of the last")
	}
}

func TestLogGoesWithItsLastUser(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "logs")
	wantFiles := func(want int) {
		t.Helper()
		if entries, err := os.ReadDir(dir); len(entries) != want || err != nil {
			t.Fatalf("got %v, %v; want %d files", entries, err, want)
		}
	}
	killed := open(t, dir, "net9-if9.log")
	check(t, killed.File().Close())
	first, second := open(t, dir, name), open(t, dir, name)
	wantFiles(1)
	check(t, first.Close())
	wantFiles(1)
	check(t, second.Close())
	wantFiles(0)
}

func TestLogIsNotLedElsewhere(t *testing.T) {
	for trick, prepare := range map[string]func(dir, victim string) error{
		"a link for the directory": func(dir, victim string) error { return os.Symlink(victim, dir) },
		"a link for the file": func(dir, victim string) error {
			return errors.Join(os.Mkdir(dir, 0o700), os.Symlink(filepath.Join(victim, name), filepath.Join(dir, name)))
		},
		"a directory that others can write": func(dir, _ string) error {
			return errors.Join(os.Mkdir(dir, 0o700), os.Chmod(dir, 0o777))
		},
	} {
		dir, victim := filepath.Join(t.TempDir(), "logs"), t.TempDir()
		check(t, prepare(dir, victim))
		if _, err := openIn(dir, name); err == nil {
			t.Errorf("%s was accepted", trick)
		}
		if entries, _ := os.ReadDir(victim); len(entries) > 0 {
			t.Errorf("%s made %v", trick, entries)
		}
	}
}
