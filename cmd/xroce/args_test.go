package main

import (
	"strings"
	"testing"

	"github.com/urfave/cli/v2"
)

func TestFlagsFirst(t *testing.T) {
	flags := []cli.Flag{
		&cli.BoolFlag{Name: "all", Aliases: []string{"a"}},
		&cli.BoolFlag{Name: "b"},
		&cli.StringFlag{Name: "size", Aliases: []string{"s"}},
	}
	commands := []*cli.Command{
		{Name: "leaf", Flags: flags},
		{Name: "group", Subcommands: []*cli.Command{{Name: "sub", Flags: flags}}},
		{Name: "raw", SkipFlagParsing: true},
	}
	for typed, want := range map[string]string{
		"":                           "",
		"leaf host --all":            "leaf --all host",
		"leaf x --size 8 y -a":       "leaf --size 8 -a x y",
		"leaf x --size=8 y":          "leaf --size=8 x y",
		"leaf x -size 8":             "leaf -size 8 x",
		"leaf x -s -1":               "leaf -s -1 x",
		"leaf x -s64 -ab":            "leaf -s 64 -a -b x",
		"leaf -abs 64 x":             "leaf -a -b -s 64 x",
		"leaf x -az":                 "leaf -az x",
		"leaf x --help":              "leaf --help x",
		"leaf x -s":                  "leaf -s",
		"leaf - -a":                  "leaf -a -- -",
		"leaf -a -- -b x":            "leaf -a -- -b x",
		"leaf -s leaf leaf":          "leaf -s leaf leaf",
		"group sub sub -a":           "group sub -a sub",
		"raw program -a -- --size x": "raw program -a -- --size x",
		"unknown leaf":               "unknown leaf",
	} {
		got := strings.Join(flagsFirst(commands, strings.Fields("xroce "+typed))[1:], " ")
		if got != want {
			t.Errorf("%q became %q, want %q", typed, got, want)
		}
	}
}

func TestPrintable(t *testing.T) {
	if got, want := printable("naïve \x1b[2J\t\u202e'"), `naïve \x1b[2J\t\u202e'`; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}
