package requester

import (
	"math"
	"time"

	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/wire"
)

const (
	// A lane's share of the window moves by this part of its queue's distance from the mean,
	// each round trip. A loss or a mark halves it.
	shareGain = 0.25
	// maxShare is how far a share can get from 1, either way.
	maxShare = 8
	// A silent lane rests for firstProbeDelay, and then eight times as long each time: 5 s at
	// most. Each trial of a dead route holds up what is behind it.
	restShift, maxSilences = 3, 4
)

// lanes divide one window among source ports, as Falcon does among its flows. Each burst takes
// the lane that has least of its share in flight, so every route is clocked by its own ACKs.
// The shares move until the routes' queues are equally long.
type lanes struct {
	// all is nil unless the requester sprays.
	all []lane
	// first is the wire.Lane of all[0], and the only one if there are none.
	first   wire.Lane
	current uint8
	// meanQueue is what all samples lately had over their lanes' least.
	meanQueue time.Duration
	// slowest is the longest of the lanes' round trips.
	slowest time.Duration
}

type lane struct {
	inFlight int
	share    float64
	// roundTrip rises at once and falls slowly. Both are 0 until there is a sample.
	roundTrip, minRoundTrip time.Duration
	// silences counts the times in a row that nothing has come back. While there are any,
	// the lane gets only a packet now and then.
	silences  uint8
	restUntil mono.Time
}

func (ls *lanes) open(count int) {
	ls.all = make([]lane, count)
	for i := range ls.all {
		ls.all[i].share = 1
	}
}

// replace moves on to other ports, whose routes may be alive. Nothing is in flight.
func (ls *lanes) replace() {
	ls.first = (ls.first + wire.Lane(max(len(ls.all), 1))) % wire.MaxLanes
	for i := range ls.all {
		ls.all[i] = lane{share: 1}
	}
}

// choose picks the lane of the next burst. One that resends is no trial of a silent lane.
func (ls *lanes) choose(now mono.Time, resends bool) *lane {
	best, start := math.Inf(1), int(ls.current)+1
	ls.slowest = 0
	shortest := -1
	for step := range ls.all {
		i := (start + step) % len(ls.all)
		l := &ls.all[i]
		load := float64(l.inFlight+1) / l.share
		switch {
		case l.silences == 0:
			ls.slowest = max(ls.slowest, l.roundTrip)
			if l.minRoundTrip != 0 && (shortest < 0 || l.minRoundTrip < ls.all[shortest].minRoundTrip) {
				shortest = i
			}
		case now >= l.restUntil && l.inFlight == 0 && !resends:
			load = 0
		default:
			load = math.MaxFloat32 * float64(l.silences)
		}
		if load < best {
			best, ls.current = load, uint8(i)
		}
	}
	// The shortest route never stands idle. A lone request then takes it, and so the controller,
	// which goes by each round's fastest answer, takes no longer route for a queue.
	if best != 0 && shortest >= 0 && ls.all[shortest].inFlight == 0 {
		ls.current = uint8(shortest)
	}
	return &ls.all[ls.current]
}

func (ls *lanes) answered(l *lane, sample time.Duration, packets int) {
	if l.minRoundTrip == 0 || sample < l.minRoundTrip {
		l.minRoundTrip = sample
	}
	l.roundTrip = max(sample, l.roundTrip+(sample-l.roundTrip)/8)
	l.silences = 0
	ls.slowest = max(ls.slowest, sample)

	queue := sample - l.minRoundTrip
	ls.meanQueue += (queue - ls.meanQueue) / time.Duration(len(ls.all))
	room := float64(ls.meanQueue-queue) / float64(max(sample, l.minRoundTrip+ls.meanQueue))
	part := min(float64(packets)/float64(max(l.inFlight, 1)), 1)
	// The last term keeps noise from adding up.
	l.scale(1 + shareGain*part*(room+(1/l.share-l.share)/(maxShare*maxShare)))
}

func (l *lane) untried() bool { return l.roundTrip == 0 && l.silences == 0 }

func (l *lane) scale(factor float64) { l.share = min(max(l.share*factor, 1.0/maxShare), maxShare) }

// silent follows a packet of which nothing has been heard in time. l may be nil.
func (l *lane) silent(now mono.Time) {
	if l != nil && now >= l.restUntil {
		l.silences = min(l.silences+1, maxSilences)
		l.restUntil = now.Add(firstProbeDelay << (restShift * (l.silences - 1)))
	}
}

// reordering returns by how much a packet may be overtaken on a lane. The least is RACK's
// quarter of the round trip (RFC 8985, 6.2).
func (ls *lanes) reordering(l *lane, minRoundTrip time.Duration) time.Duration {
	window := 2*max(ls.slowest-minRoundTrip, 0) + minRoundTrip/4 + minProbeDelay
	if l.untried() {
		return max(window, firstProbeDelay)
	}
	return window
}

// longestWait returns how long an answer may yet take, or 0 with one lane.
func (ls *lanes) longestWait() time.Duration {
	for i := range ls.all {
		if l := &ls.all[i]; l.inFlight > 0 && l.untried() {
			return max(2*ls.slowest, firstProbeDelay)
		}
	}
	return 2 * ls.slowest
}
