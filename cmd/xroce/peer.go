package main

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net/netip"
	"os"
	"os/signal"
	"syscall"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/peer"
	"github.com/xroce/xroce/cmd/xroce/perf"
	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

const (
	defaultQPN        wire.QPN = 0x11
	defaultPathMTU    wire.MTU = 1024
	defaultBufferSize          = 1 << 20
	// noRequest is an Op that no work request has.
	noRequest = verbs.Recv
)

// peerLine is the command line of xroce peer, parsed.
type peerLine struct {
	peer.Options
	local                             netip.Addr
	size                              int
	fill                              func([]byte)
	file, save, saveMessages, capture string
}

func peerCommand() *cli.Command {
	line := &peerLine{fill: peer.Patterns["words"], Options: peer.Options{
		Type: verbs.RC, QPN: defaultQPN, MTU: defaultPathMTU, PKey: wire.DefaultPKey, QKey: 0x11111111,
		Timeout: 14, Retries: 7, RNRRetries: 7, RNRTimer: 12, Congestion: "none", Access: allRemote,
		Receives: 256, ReceiveSize: 64 << 10, Request: verbs.SendWR{Op: noRequest, Operand: 1}, Count: 1,
	}}
	return &cli.Command{
		Name:      "peer",
		Usage:     "run one QP from numbers, as the counterpart of a NIC or an FPGA",
		ArgsUsage: "PEER",
		Flags:     line.flags(),
		Action:    line.run,
	}
}

func (line *peerLine) flags() []cli.Flag {
	o, r := &line.Options, &line.Request
	services := map[string]verbs.QPType{"RC": verbs.RC, "UC": verbs.UC, "UD": verbs.UD}
	ops := map[string]verbs.Op{
		"none": noRequest, "send": verbs.Send, "write": verbs.Write, "read": verbs.Read, "fetch-add": verbs.FetchAdd, "compare-swap": verbs.CompareSwap,
	}
	return []cli.Flag{
		localFlag(&line.local),
		valueFlag("connection c", &o.Type, oneOf(services), "`SERVICE`: RC, UC or UD (default: RC)"),
		valueFlag("qpn", &o.QPN, parseQPN, "this QP's `NUMBER` (default: 0x11)"),
		valueFlag("peer-qpn", &o.PeerQPN, parseQPN, "the peer's QP `NUMBER` (required)"),
		valueFlag("psn", &o.PSN, parsePSN, "the first `PSN` that this QP sends (default: 0)"),
		valueFlag("peer-psn", &o.PeerPSN, parsePSN, "the first `PSN` that the peer sends (default: 0)"),
		valueFlag("mtu m", &o.MTU, perf.ParseMTU, "path `MTU` (default: 1024)"),
		valueFlag("pkey", &o.PKey, numberIn(1, ^wire.PKey(0)), "the partition's `KEY` (default: 0xffff)"),
		valueFlag("qkey", &o.QKey, numberIn(0, ^wire.QKey(0)), "the Q_`KEY` of both UD QPs (default: 0x11111111)"),
		valueFlag("tclass", &o.TrafficClass, numberIn[uint8](0, math.MaxUint8), "IP traffic `CLASS`"),
		valueFlag("qp-timeout u", &o.Timeout, numberIn[uint8](0, 31), "ACK timeout of 4.096 µs × 2^`N` (default: 14)"),
		valueFlag("retries", &o.Retries, parseRetries, "resend `N` times (default: 7)"),
		valueFlag("rnr-retries", &o.RNRRetries, parseRetries, "resend `N` times after RNR NAKs; 7 is for ever (default: 7)"),
		valueFlag("cc", &o.Congestion, congestionName, "congestion control `ALGORITHM`: delay, compete, dcqcn or none (default: none)"),

		valueFlag("address", &o.Address, parseUint64, "the buffer's `ADDRESS` (default: 0)"),
		valueFlag("rkey", &o.RKey, parseKey, "the buffer's R_`KEY` (default: 0)"),
		valueFlag("size", &line.size, perf.ParseSize, "the buffer's `SIZE` (default: that of --file, or 1MiB)"),
		valueFlag("access", &o.Access, parseAccess, "the peer's `RIGHTS`: any of write,read,atomic, or none (default: all)"),
		valueFlag("file", &line.file, anyText, "start the buffer with the contents of `FILE`"),
		valueFlag("pattern", &line.fill, oneOf(peer.Patterns), "fill the rest with a `PATTERN`: words, bytes or zero (default: words)"),
		valueFlag("save", &line.save, anyText, "write the buffer to `FILE` at the end"),

		valueFlag("receives", &o.Receives, between(0, verbs.MaxQueueDepth), "keep `N` receives posted (default: 256)"),
		valueFlag("receive-size", &o.ReceiveSize, perf.ParseSize, "the `SIZE` of each (default: 64K)"),
		valueFlag("save-messages", &line.saveMessages, anyText, "write the SENDs that arrive to `FILE`, end to end"),
		valueFlag("expect", &o.Expect, between(0, math.MaxInt32), "end after `N` messages"),
		switchFlag("verify", &o.Verify, "compare each SEND that arrives, and each READ, with the file or pattern"),

		valueFlag("op", &r.Op, oneOf(ops), "post a `REQUEST`: send, write, read, fetch-add, compare-swap or none (default: none)"),
		valueFlag("length s", &o.Length, perf.ParseSize, "its `SIZE` (default: that of --file or --size; with neither, or for UD, one packet)"),
		valueFlag("count n", &o.Count, between(1, math.MaxInt32), "post it `N` times, and then end (default: 1)"),
		valueFlag("peer-address", &r.Remote.Addr, parseUint64, "its `ADDRESS` at the peer (default: 0)"),
		valueFlag("peer-rkey", &r.Remote.Key, parseKey, "its R_`KEY` (default: 0)"),
		valueFlag("imm", &r.Imm, numberIn[uint32](0, math.MaxUint32), "add an immediate `VALUE` to a send or write"),
		valueFlag("operand", &r.Operand, parseUint64, "the `VALUE` to add or swap in (default: 1)"),
		valueFlag("compare", &r.Compare, parseUint64, "the `VALUE` that compare-swap expects (default: 0)"),

		valueFlag("duration D", &o.Duration, perf.ParseDuration, "end after `SECONDS`"),
		valueFlag("write w", &line.capture, anyText, "record the packets in `FILE`, as pcap"),
	}
}

// finish fills in what depends on several flags.
func (line *peerLine) finish(c *cli.Context) error {
	if !c.IsSet("peer-qpn") {
		return usageError(c, errors.New("give the peer's QP number with --peer-qpn"), false)
	}
	if err := line.makeBuffer(); err != nil {
		return err
	}
	if !c.IsSet("length") {
		line.Length = len(line.Buffer)
		if line.Type == verbs.UD || line.file == "" && line.size == 0 {
			line.Length = min(line.Length, int(line.MTU))
		}
	}
	op := &line.Request.Op
	withImm, canHaveImm := map[verbs.Op]verbs.Op{verbs.Send: verbs.SendImm, verbs.Write: verbs.WriteImm}[*op]
	switch {
	case c.IsSet("imm") && !canHaveImm:
		return usageError(c, errors.New("--imm goes with --op send or write"), false)
	case c.IsSet("imm"):
		*op = withImm
	case *op == noRequest:
		line.Count = 0
	case *op == verbs.FetchAdd || *op == verbs.CompareSwap:
		line.Length = 8
	}
	return line.Check()
}

func (line *peerLine) makeBuffer() error {
	var contents []byte
	if line.file != "" {
		file, err := os.Open(line.file)
		if err != nil {
			return err
		}
		defer file.Close()
		if contents, err = io.ReadAll(io.LimitReader(file, int64(cmp.Or(line.size, wire.MaxMessage))+1)); err != nil {
			return err
		}
	}
	size := cmp.Or(line.size, min(len(contents), wire.MaxMessage), defaultBufferSize)
	if len(contents) > size {
		return fmt.Errorf("%s does not fit a buffer of %d bytes", line.file, size)
	}
	// An atomic needs its memory to be aligned as its address is.
	skew := int(line.Address % 8)
	line.Buffer = make([]byte, (skew+size+7)&^7)[skew:][:size]
	line.fill(line.Buffer)
	copy(line.Buffer, contents)
	return nil
}

// outputs are files that are made before a run, so that a wrong path does not lose its results.
type outputs []*os.File

// create returns nil for no path.
func (o *outputs) create(path string, err *error) *os.File {
	if path == "" || *err != nil {
		return nil
	}
	file, failure := createPrivate(path)
	if *err = failure; failure == nil {
		*o = append(*o, file)
	}
	return file
}

func (o *outputs) close(err *error) {
	for _, file := range *o {
		*err = errors.Join(*err, file.Close())
	}
}

func (line *peerLine) run(c *cli.Context) (err error) {
	route, err := locatePeer(c, line.local)
	if err != nil {
		return err
	}
	if err := line.finish(c); err != nil {
		return err
	}
	var files outputs
	defer files.close(&err)
	if file := files.create(line.saveMessages, &err); file != nil {
		line.Messages = file
	}
	if file := files.create(line.capture, &err); file != nil {
		line.Trace = rawport.NewTrace(file)
	}
	save := files.create(line.save, &err)
	if err != nil {
		return err
	}
	ctx, stop := signal.NotifyContext(c.Context, os.Interrupt, syscall.SIGTERM, syscall.SIGHUP)
	defer stop()
	err = peer.Run(ctx, route, &line.Options, peer.Output{Results: c.App.Writer, Notes: c.App.ErrWriter})
	if save != nil {
		_, saveErr := save.Write(line.Buffer)
		err = errors.Join(err, saveErr)
	}
	return err
}
