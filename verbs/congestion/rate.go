package congestion

import (
	"strconv"
	"time"
)

// Units of Rate.
const (
	Kbps Rate = 1e3
	Mbps Rate = 1e6
	Gbps Rate = 1e9
)

// RateOf returns the rate that moves so many bytes in a time.
func RateOf(bytes int, in time.Duration) Rate { return Rate(float64(bytes) * 8 / in.Seconds()) }

// Time returns how long so many bytes take at the rate.
func (r Rate) Time(bytes int) time.Duration {
	if r == 0 {
		return 0
	}
	return time.Duration(float64(bytes) * 8e9 / float64(r))
}

func (r Rate) String() string {
	unit, name := Rate(1), " bit/s"
	switch {
	case r >= Gbps:
		unit, name = Gbps, " Gbit/s"
	case r >= Mbps:
		unit, name = Mbps, " Mbit/s"
	case r >= Kbps:
		unit, name = Kbps, " kbit/s"
	}
	return strconv.FormatFloat(float64(r)/float64(unit), 'g', 4, 64) + name
}
