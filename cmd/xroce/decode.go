package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"syscall"

	"github.com/urfave/cli/v2"
	"golang.org/x/term"

	"github.com/xroce/xroce/cmd/xroce/decode"
)

func decodeCommand() *cli.Command {
	return &cli.Command{
		Name:      "decode",
		Usage:     "explain the RoCEv2 and iWARP traffic in a pcap or pcapng file, and check its CRCs",
		ArgsUsage: "FILE",
		Flags:     []cli.Flag{jsonFlag(), &cli.BoolFlag{Name: "flows", Usage: "print the flows alone, and not their packets"}},
		Action:    runDecode,
	}
}

func runDecode(c *cli.Context) (err error) {
	if c.NArg() != 1 {
		return usageError(c, errors.New("name one capture file, or - for standard input"), false)
	}
	name, file := c.Args().First(), os.Stdin
	switch {
	case name != "-":
		if file, err = openCapture(name); err != nil {
			return err
		}
		defer file.Close()
	case term.IsTerminal(syscall.Stdin):
		return errors.New("standard input is a terminal; name a file, or pipe a capture in")
	default:
		name = "standard input"
	}
	out := bufio.NewWriter(c.App.Writer)
	if err = explainCapture(flushFirst{file, out}, out, c.App.ErrWriter, c.Bool("json"), c.Bool("flows")); err != nil {
		err = fmt.Errorf("%s: %w", name, err)
	}
	if err := out.Flush(); err != nil { // then it was not the capture's fault
		return err
	}
	return err
}

func openCapture(name string) (*os.File, error) {
	if info, err := os.Stat(name); err == nil && info.IsDir() {
		return nil, fmt.Errorf("%s is a directory; name a capture file", name)
	}
	return os.Open(name)
}

// flushFirst shows what has been decoded before it waits for more of a live capture.
type flushFirst struct {
	in  io.Reader
	out *bufio.Writer
}

func (f flushFirst) Read(b []byte) (int, error) {
	if err := f.out.Flush(); err != nil {
		return 0, err
	}
	return f.in.Read(b)
}

// explainCapture prints all that comes before a break in the file, flows included.
func explainCapture(in io.Reader, out *bufio.Writer, notes io.Writer, asJSON, flowsOnly bool) error {
	decoder, err := decode.New(in)
	if err != nil {
		return err
	}
	encoder := json.NewEncoder(out)
	printFlows := func(flows []*decode.Flow) (err error) {
		if !asJSON {
			return decode.PrintFlows(out, flows)
		}
		for i := 0; i < len(flows) && flowsOnly && err == nil; i++ {
			err = encoder.Encode(flows[i])
		}
		return err
	}
	decoder.OnIWARP(func(m *decode.Message) {
		// out keeps its first error for the next Flush.
		if asJSON && !flowsOnly {
			_ = encoder.Encode(m.Record())
		} else if !flowsOnly {
			fmt.Fprintln(out, m.Line(decoder.Start()))
		}
	})
	for err == nil {
		var packets []decode.Packet
		packets, err = decoder.Next()
		for i := 0; i < len(packets) && !flowsOnly && err == nil; i++ {
			if asJSON {
				err = encoder.Encode(packets[i].Record())
			} else {
				_, err = fmt.Fprintln(out, packets[i].Line(decoder.Start()))
			}
		}
		if retired := decoder.Retire(); retired != nil && err == nil {
			err = printFlows(retired)
		}
	}
	if errors.Is(err, io.EOF) {
		err = nil
	}
	summary := decoder.Summary()
	if asJSON {
		for _, note := range summary.Notes() {
			fmt.Fprintln(notes, note)
		}
		for i := 0; i < len(summary.TCPFlows) && flowsOnly; i++ {
			err = errors.Join(err, encoder.Encode(summary.TCPFlows[i]))
		}
		return errors.Join(err, printFlows(summary.Flows))
	}
	if !flowsOnly && summary.RoCEFrames+len(summary.TCPFlows) > 0 {
		fmt.Fprintln(out)
	}
	return errors.Join(err, summary.Print(out))
}
