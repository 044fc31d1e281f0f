package perf

import (
	"fmt"
	"math"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/xroce/xroce/internal/roce/wire"
)

var sizeSyntax = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([kmg])i?)?b?$`)

// ParseSize takes a number of bytes such as 4096, 0x1000, 64K or 1.5MiB. As in
// perftest, every unit is a power of 1024.
func ParseSize(text string) (int, error) {
	var size float64
	lower := strings.ToLower(strings.TrimSpace(text))
	if parts := sizeSyntax.FindStringSubmatch(lower); parts != nil {
		size, _ = strconv.ParseFloat(parts[1], 64) // fails only with an infinity, which is refused below
		size *= map[string]float64{"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}[parts[2]]
	} else if n, err := strconv.ParseUint(lower, 0, 64); err == nil {
		size = float64(n)
	} else {
		return 0, fmt.Errorf("%q is not a size such as 512, 64K or 1MiB", text)
	}
	switch {
	case size > wire.MaxMessage:
		return 0, fmt.Errorf("%s is more than the longest message, 2GiB", text)
	case size != math.Trunc(size):
		return 0, fmt.Errorf("%s is not a whole number of bytes", text)
	}
	return int(size), nil
}

// ParseMTU takes a path MTU.
func ParseMTU(text string) (wire.MTU, error) {
	size, err := ParseSize(text)
	if mtu := wire.MTU(size); err == nil && mtu.Valid() {
		return mtu, nil
	}
	return 0, fmt.Errorf("%q is not a path MTU: use 256, 512, 1024, 2048 or 4096", text)
}

// ParseDuration takes a number of seconds, or a time with a unit such as 500ms.
func ParseDuration(text string) (time.Duration, error) {
	withUnit := text
	if strings.Trim(text, "0123456789.") == "" {
		withUnit += "s"
	}
	d, err := time.ParseDuration(withUnit)
	if err != nil || d <= 0 || d > maxDuration {
		return 0, fmt.Errorf("%q is not a time such as 10 or 500ms, of up to a year", text)
	}
	return d, nil
}

// ParseRate takes a number of Gbit/s, from 0.000001 to 10000.
func ParseRate(text string) (float64, error) {
	if rate, err := strconv.ParseFloat(strings.TrimSpace(text), 64); err == nil && rate >= 1e-6 && rate <= 1e4 {
		return rate, nil
	}
	return 0, fmt.Errorf("%q is not a number of Gbit/s such as 2 or 0.01", text)
}

// ParseGroup takes a multicast address, or perftest's form of one: sixteen
// numbers with colons between them.
func ParseGroup(text string) (netip.Addr, error) {
	group, err := netip.ParseAddr(text)
	if fields := strings.Split(text, ":"); len(fields) == 16 {
		var gid [16]byte
		for i, field := range fields {
			var octet uint64
			if octet, err = strconv.ParseUint(field, 0, 8); err != nil {
				break
			}
			gid[i] = byte(octet)
		}
		group = netip.AddrFrom16(gid)
	}
	if group = group.Unmap().WithZone(""); err != nil || !group.IsMulticast() {
		return netip.Addr{}, fmt.Errorf("%q is not a multicast address such as 239.1.2.3 or ff05::123", text)
	}
	return group, nil
}
