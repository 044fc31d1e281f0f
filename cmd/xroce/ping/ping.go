// Package ping finds out whether RoCEv2 gets to a host and back. The host's connection
// manager answers, so no program has to run there.
package ping

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"
	"slices"
	"time"

	"github.com/xroce/xroce/cmd/xroce/rawport"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/driver"
	"github.com/xroce/xroce/internal/roce/wire"
)

// A Verdict is the outcome in a word.
type Verdict string

// The verdicts.
const (
	OK          Verdict = "ok"
	NoRoute     Verdict = "no route"
	NoNeighbour Verdict = "no neighbour"
	// Filtered is for a host that answers other packets, Closed for one that refuses
	// RoCE's, and Silent for one that answers nothing.
	Filtered Verdict = "filtered port"
	Closed   Verdict = "closed port"
	Silent   Verdict = "no answer"
	MTUHole  Verdict = "MTU hole"
)

// Result is what `xroce ping --json` prints.
type Result struct {
	Peer    string     `json:"peer"`
	Local   netip.Addr `json:"local,omitzero"`
	Device  string     `json:"interface,omitzero"`
	Verdict Verdict    `json:"verdict"`
	// Detail has the cause and the remedy of a failure, or why the path MTU is unknown.
	Detail   string `json:"detail,omitzero"`
	Sent     int    `json:"sent"`
	Answered int    `json:"answered"`

	Least  time.Duration `json:"rtt_min_ns,omitzero"`
	Median time.Duration `json:"rtt_median_ns,omitzero"`
	Most   time.Duration `json:"rtt_max_ns,omitzero"`
	MTU    wire.MTU      `json:"path_mtu,omitzero"`
}

// Err returns nil if RoCE gets there.
func (r *Result) Err() error {
	if r.Verdict == OK {
		return nil
	}
	return fmt.Errorf("%s: %s", r.Verdict, r.Detail)
}

// Options adjust Run.
type Options struct {
	Count    int
	Interval time.Duration
	// MTU is the path MTU that must get through. It defaults to the largest that fits the link.
	MTU wire.MTU
	// Progress gets a line for each probe.
	Progress io.Writer
}

// Run returns an error only if it could not find out.
func Run(ctx context.Context, route rawport.Route, o Options) (Result, error) {
	result := Result{Peer: route.Peer.String(), Local: route.Local, Device: route.Device()}
	if o.MTU == 0 {
		o.MTU = max(wire.MTUForLink(route.Link.MTU), wire.MinMTU)
	}
	if err := route.CheckMTU(o.MTU); err != nil {
		return result, err
	}
	roundTrips, unresolved, err := probe(ctx, route, o, &result)
	if err != nil {
		return result, err
	}
	if len(roundTrips) == 0 {
		return result, result.explainSilence(route, unresolved)
	}
	slices.Sort(roundTrips)
	result.Answered = len(roundTrips)
	result.Least, result.Median, result.Most = roundTrips[0], roundTrips[len(roundTrips)/2], roundTrips[len(roundTrips)-1]
	return result, result.measureMTU(route, o.MTU)
}

// probe returns as unresolved why the device finds no way to the peer.
func probe(ctx context.Context, route rawport.Route, o Options, result *Result) (roundTrips []time.Duration, unresolved, err error) {
	sessions, err := ondemand.Dial([]string{route.Device()}, protocol.CMSession)
	if err != nil {
		return nil, nil, err
	}
	session := sessions[0]
	defer session.Close()
	ends := driver.Ends{Local: route.Local, Peer: route.Peer}
	way, err := client.Call(session, protocol.CMResolve, ends)
	if err != nil {
		return nil, nil, err
	}
	if way.Err != nil {
		return nil, way.Err, nil
	}
	for next := time.Now(); result.Sent < o.Count; next = next.Add(o.Interval) {
		select {
		case <-time.After(time.Until(next)):
		case <-ctx.Done():
			if result.Sent == 0 {
				return nil, nil, errors.New("interrupted")
			}
			return roundTrips, nil, nil
		}
		roundTrip, err := client.Call(session, protocol.Ping, ends)
		if err != nil {
			return nil, nil, err
		}
		result.Sent++
		if roundTrip == 0 {
			fmt.Fprintf(o.Progress, "%d: no answer from %s\n", result.Sent, route.Peer)
			continue
		}
		roundTrips = append(roundTrips, roundTrip)
		fmt.Fprintf(o.Progress, "%d: %s answers in %v\n", result.Sent, route.Peer, Round(roundTrip))
	}
	return roundTrips, nil, nil
}

// Round leaves out the digits of a round trip that mean nothing.
func Round(d time.Duration) time.Duration { return d.Round(time.Microsecond) }
