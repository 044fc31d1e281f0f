package roce

import (
	"slices"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/mono"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/requester"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// What two xroce ends can add to the wire. See docs/extensions.md.
const (
	Selective = rdma.Extensions(maps.ExtensionSelective)
	Bundles   = rdma.Extensions(maps.ExtensionBundles)
)

// room returns how much a bundle of the QP may hold now.
func (p *packing) room(qp *QP, now mono.Time) int {
	if qp.agreement.used&Bundles == 0 {
		return 0
	}
	if p.bundles.rests(now) {
		return int(qp.mtu)
	}
	const linkHeader = 18
	ipHeaders := len(qp.paths.current().template.Network())
	return min(qp.dev.port.LinkMTU, link.MaxFrame-linkHeader) - ipHeaders - wire.BTHLen - wire.ICRCLen
}

// keptResponses have overtaken an earlier response. Their data is delivered in turn,
// since two READs may fill the same buffer.
type keptResponses []keptResponse

type keptResponse struct {
	response requester.Response
	original uint64
	payload  []byte
}

func (k *keptResponses) add(spares *sparePayloads, response *requester.Response, original uint64, payload []byte) {
	*k = append(*k, keptResponse{*response, original, append(spares.take(), payload...)})
}

func (k *keptResponses) find(psn rdma.PSN) *keptResponse {
	return &(*k)[slices.IndexFunc(*k, func(kept keptResponse) bool { return kept.response.PSN == psn })]
}

// prune drops those that the requester has no more use for.
func (k *keptResponses) prune(spares *sparePayloads, r *requester.Requester) {
	*k = slices.DeleteFunc(*k, func(kept keptResponse) bool {
		needless := !r.Keeping() || kept.response.PSN.Sub(r.UnackedPSN()) < 0
		if needless {
			spares.give(kept.payload)
		}
		return needless
	})
}

// sparePayloads are buffers that a device holds on to between losses.
type sparePayloads [][]byte

func (s *sparePayloads) take() (buffer []byte) {
	if last := len(*s) - 1; last >= 0 {
		buffer = (*s)[last]
		*s = (*s)[:last]
	}
	return buffer
}

func (s *sparePayloads) give(buffer []byte) {
	if len(*s) < requester.Span {
		*s = append(*s, buffer[:0])
	}
}
