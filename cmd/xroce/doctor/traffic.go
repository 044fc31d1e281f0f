package doctor

import (
	"fmt"
	"slices"

	"github.com/xroce/xroce/internal/agent/protocol"
)

// symptoms are the counters that point at a mistake, the most telling first.
var symptoms = []struct{ counter, meaning, remedy string }{
	{"drop_bad_icrc", "packets had a bad ICRC", "look for NAT or another device on the path that rewrites headers"},
	{"drop_bad_pkey", "packets had a P_Key of another partition", "give both ends the same --pkey"},
	{"drop_wrong_peer", "packets came from another address than their QP's peer", "check which address the peer sends from"},
	{"drop_inbox_full", "packets found a process too far behind", "poll more often, or use device memory"},
	{"bundle_fallbacks", "connections lost their long frames", "give every hop the MTU of this link"},
}

func (s *subject) checkTraffic() Finding {
	for i := range s.device.QPs {
		if qp := &s.device.QPs[i]; qp.Error+qp.Waiting != "" {
			return warn(fmt.Sprintf("QP %#06x: %s", uint32(qp.QPN), qp.Error+qp.Waiting), "see `xroce qp "+s.name+"` at both ends")
		}
	}
	counters := s.device.Counters
	for _, s := range symptoms {
		if n := counters[s.counter]; n > 0 {
			return warn(fmt.Sprintf("%d %s", n, s.meaning), s.remedy)
		}
	}
	if n := counters["drop_unknown_qp"]; n > 0 && slices.ContainsFunc(s.device.QPs, neverUsed) {
		return warn(fmt.Sprintf("%d packets were for QP numbers that do not exist, while a connected QP has had none", n),
			"compare the numbers that `xroce qp "+s.name+"` shows with those that the peer uses")
	}
	if counters["ack_timeouts"] > 0 && counters["rx_packets"] == 0 {
		return warn("requests time out, and no RoCE packet has ever arrived",
			"check that the peer's device is up, and that UDP port 4791 is open both ways")
	}
	return ok("%d frames sent, %d received, %d packets resent", counters["tx_packets"], counters["rx_packets"], counters["retransmits"])
}

func neverUsed(qp protocol.QPStatus) bool {
	return qp.Peer.IsValid() && qp.ReceivedPackets == 0 && qp.SentPackets == 0
}
