package main

import (
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strconv"
	"strings"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// This file has the flags that peer, conform and ping share.

type unsigned interface {
	~uint8 | ~uint16 | ~uint32 | ~uint64
}

// numberIn parses a number in decimal or, after 0x, in hexadecimal. A leading 0 is not octal:
// a register is often written that way.
func numberIn[T unsigned](least, most T) func(string) (T, error) {
	return func(text string) (T, error) {
		digits, hex := strings.CutPrefix(strings.ToLower(strings.ReplaceAll(text, "_", "")), "0x")
		n, err := strconv.ParseUint(digits, map[bool]int{false: 10, true: 16}[hex], 64)
		if err != nil || n < uint64(least) || n > uint64(most) {
			return 0, fmt.Errorf("give a number from %d to %#x, in decimal or after 0x", least, uint64(most))
		}
		return T(n), nil
	}
}

var (
	parseQPN     = numberIn(wire.ManagementQPN+1, wire.MulticastQPN-1)
	parsePSN     = numberIn(0, wire.MaxPSN)
	parseKey     = numberIn(0, ^wire.Key(0))
	parseUint64  = numberIn(0, ^uint64(0))
	parseRetries = numberIn[uint8](0, 7)
)

func anyText(text string) (string, error) { return text, nil }

func oneOf[T any](choices map[string]T) func(string) (T, error) {
	return func(text string) (T, error) {
		for name, value := range choices {
			if strings.EqualFold(name, text) {
				return value, nil
			}
		}
		var none T
		return none, fmt.Errorf("choose from %s", strings.Join(slices.Sorted(maps.Keys(choices)), ", "))
	}
}

const allRemote = verbs.RemoteWrite | verbs.RemoteRead | verbs.RemoteAtomic

func parseAccess(text string) (access verbs.Access, _ error) {
	parse := oneOf(map[string]verbs.Access{"none": 0, "write": verbs.RemoteWrite, "read": verbs.RemoteRead, "atomic": verbs.RemoteAtomic})
	for name := range strings.SplitSeq(text, ",") {
		right, err := parse(name)
		if err != nil {
			return 0, fmt.Errorf("%w, with commas between", err)
		}
		access |= right
	}
	return access, nil
}

func localFlag(into *netip.Addr) cli.Flag {
	parse := func(text string) (netip.Addr, error) {
		addr, err := netip.ParseAddr(text)
		if err != nil {
			return addr, errors.New("give an IP address")
		}
		return addr.Unmap(), nil
	}
	return valueFlag("local", into, parse, "send from `ADDRESS` (default: the one that routing picks)")
}

// locatePeer finds the way to the command's only operand.
func locatePeer(c *cli.Context, local netip.Addr) (rawport.Route, error) {
	if c.NArg() != 1 || c.Args().First() == "" {
		return rawport.Route{}, usageError(c, errors.New("name one peer"), false)
	}
	return rawport.Locate(c.Context, c.Args().First(), local)
}
