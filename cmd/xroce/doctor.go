package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/doctor"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:      "doctor",
		Usage:     "check whether xroce can run on an interface, and say how to mend what is wrong",
		ArgsUsage: "[IFACE]",
		Flags:     []cli.Flag{jsonFlag()},
		Action:    runDoctor,
	}
}

func runDoctor(c *cli.Context) error {
	name, err := optionalInterface(c)
	names := []string{name}
	if err == nil && name == "" {
		names, err = doctor.Candidates()
	}
	if err != nil {
		return err
	}
	var unfit []string
	for _, name := range names {
		report, err := doctor.Examine(name)
		if err != nil {
			return err
		}
		if !report.OK {
			unfit = append(unfit, report.Interface)
		}
		if !c.Bool("json") {
			printReport(c.App.Writer, &report)
		} else if err := printJSON(c, report); err != nil {
			return err
		}
	}
	if len(unfit) > 0 {
		return fmt.Errorf("checks failed on %s; each has its remedy above", strings.Join(unfit, ", "))
	}
	return nil
}

func printReport(w io.Writer, report *doctor.Report) {
	fmt.Fprintf(w, "%s:\n", printable(report.Interface))
	for _, f := range report.Findings {
		fmt.Fprintf(w, "  %-4s  %-10s  %s\n", f.Verdict, f.Check, printable(f.Detail))
		if f.Remedy != "" {
			fmt.Fprintf(w, "%20sremedy: %s\n", "", printable(f.Remedy))
		}
	}
}
