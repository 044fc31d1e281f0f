package verbs

import (
	"slices"
	"time"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// Extensions is a set of xroce's additions to the wire of reliable connections.
// Both ends of a connection must use the same set: what each has offered.
type Extensions uint32

const (
	// Selective keeps packets that arrive out of order, and resends only the holes.
	Selective = Extensions(maps.ExtensionSelective)
	// Bundles puts packets that are ready together into one frame.
	Bundles = Extensions(maps.ExtensionBundles)

	// AllExtensions is what this version offers.
	AllExtensions = Selective | Bundles
)

const (
	// After this many large frames in a row are lost, bundles are kept to the size
	// of a standard packet for a while.
	largeFrameStrikes = 4
	largeFrameRest    = 2 * time.Second
)

// largeFrames finds out whether bundles that exceed the path MTU get through, by
// following one packet in one of them at a time.
type largeFrames struct {
	trial     PSN
	onTrial   bool
	strikes   int
	restUntil mono.Time
}

// bundleRoom returns how much a bundle may hold now.
func (qp *QP) bundleRoom(l *largeFrames, now mono.Time) int {
	if qp.attr.Extensions&Bundles == 0 {
		return 0
	}
	if now < l.restUntil {
		return int(qp.attr.MTU)
	}
	const linkHeader = 18
	ipHeaders := len(qp.path().template.Network())
	return min(qp.dev.port.LinkMTU, link.MaxFrame-linkHeader) - ipHeaders - wire.BTHLen - wire.ICRCLen
}

// sent follows a packet's first transmission.
func (l *largeFrames) sent(psn PSN, t *turn, mtu MTU) {
	// No PSN is sent before the one that far back has been acknowledged.
	if l.onTrial && psn.Sub(l.trial) >= requester.Span {
		l.onTrial, l.strikes = false, 0
	}
	if !l.onTrial && t.room > 0 && t.length > int(mtu) {
		l.trial, l.onTrial = psn, true
	}
}

// resent follows a request to send count packets again, which go one to a frame.
func (l *largeFrames) resent(psn PSN, count uint32, d *Device, now mono.Time) {
	if !l.onTrial || uint32(l.trial.Sub(psn)) >= count {
		return
	}
	l.onTrial = false
	if l.strikes++; l.strikes >= largeFrameStrikes {
		l.restUntil = now.Add(largeFrameRest)
		d.counters.BundleFallbacks++
	}
}

// keptResponse is one that overtook an earlier response. Its data is delivered
// in turn, since two READs may fill the same buffer.
type keptResponse struct {
	response requester.Response
	original uint64
	payload  []byte
}

// maxSpareResponses bounds the buffers that a device holds on to between losses.
const maxSpareResponses = requester.Span

func (qp *QP) keep(response *requester.Response, original uint64, payload []byte) {
	var k keptResponse
	if spare := &qp.dev.spareResponses; len(*spare) > 0 {
		k.payload, *spare = (*spare)[len(*spare)-1], (*spare)[:len(*spare)-1]
	}
	k.response, k.original, k.payload = *response, original, append(k.payload, payload...)
	qp.kept = append(qp.kept, k)
}

// deliverKept hands the requester the kept responses whose turn has come.
func (qp *QP) deliverKept(now mono.Time) {
	r := &qp.requester
	for psn, ok := r.NextKept(); ok; psn, ok = r.NextKept() {
		k := &qp.kept[slices.IndexFunc(qp.kept, func(k keptResponse) bool { return k.response.PSN == psn })]
		qp.judge(&k.response, k.original, k.payload, now)
	}
	qp.kept = slices.DeleteFunc(qp.kept, func(k keptResponse) bool {
		needless := !r.Keeping() || k.response.PSN.Sub(r.UnackedPSN()) < 0
		if spare := &qp.dev.spareResponses; needless && len(*spare) < maxSpareResponses {
			*spare = append(*spare, k.payload[:0])
		}
		return needless
	})
}
