package perf

import (
	"cmp"
	"fmt"
	"io"
	"net/netip"
	"slices"

	"github.com/xroce/xroce/cmd/xroce/perf/handshake"
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// qKey is perftest's.
const qKey verbs.QKey = 0x11111111

// Stock perftest's own group has interface-local scope, so it reaches no other host.
var (
	defaultGroup4 = netip.MustParseAddr("239.255.201.133")
	defaultGroup6 = netip.MustParseAddr("ff05:0:2:c985::")
)

// resources are a test's verbs objects.
type resources struct {
	pd *verbs.PD
	cq *verbs.CQ
	// Data leaves from the source and arrives in the sink. The target of an
	// atomic is in the source. An end that needs only one has nil for the other.
	source, sink *verbs.MR
	domain       *verbs.XRCDomain
	srq          *verbs.SRQ
	// qps has one QP for each lane. XRC's are one-way, so where perftest
	// allows for traffic both ways the initiators are followed by as many targets.
	qps  []*verbs.QP
	keys []handshake.Key

	closers []io.Closer
}

// keep notes an object to be closed when the test ends.
func (r *resources) keep(object io.Closer, err error) error {
	if err == nil {
		r.closers = append(r.closers, object)
	}
	return err
}

func (r *resources) release() {
	for _, object := range slices.Backward(r.closers) {
		_ = object.Close() // the test is over, and closing the device frees whatever this leaves
	}
}

func (s *session) acquire() (err error) {
	if s.pd, err = s.dev.NewPD(); s.keep(s.pd, err) != nil {
		return err
	}
	depth := 1
	if s.posts() {
		depth += s.QPCount * s.SendDepth
	}
	if s.receives() {
		depth += s.QPCount * s.recvDepth
	}
	if s.cq, err = s.dev.NewCQ(depth); s.keep(s.cq, err) != nil {
		return fmt.Errorf("%w: give a smaller -q, -t or -r", err)
	}
	if err := s.acquireMemory(); err != nil {
		return err
	}
	if err := s.acquireSRQ(); err != nil {
		return err
	}
	return s.acquireLanes()
}

func (s *session) acquireMemory() (err error) {
	gives, takes := s.posts(), s.serves()
	if s.Test.fetches() {
		gives, takes = takes, gives
	}
	access := verbs.LocalWrite | map[Verb]verbs.Access{Write: verbs.RemoteWrite, Read: verbs.RemoteRead, Atomic: verbs.RemoteAtomic}[s.Test.Verb]
	if gives {
		if s.source, err = s.newArea(access); err != nil {
			return err
		}
	}
	if takes {
		s.sink, err = s.newArea(access)
	}
	return err
}

func (s *session) newArea(access verbs.Access) (mr *verbs.MR, err error) {
	size := s.lanes * s.laneSize
	if s.Memory == HeapMemory {
		// Pages that nobody has written are all one page of zeros, which would
		// flatter a sender and make a receiver take its faults during the test.
		area := make([]byte, size)
		for page := 0; page < size; page += s.terms.Page {
			area[page] = 0
		}
		mr, err = s.pd.Register(area, access)
	} else {
		mr, err = s.pd.Alloc(size, access)
	}
	if s.keep(mr, err) != nil {
		return nil, fmt.Errorf("%d bytes of %s memory: %w", size, s.Memory, err)
	}
	return mr, nil
}

func (s *session) acquireSRQ() (err error) {
	config := verbs.SRQConfig{Depth: 1, MaxBuffers: 1}
	if s.receives() {
		config.Depth = s.QPCount * s.recvDepth
	}
	switch {
	case s.Connection == XRC:
		// Even a WRITE names an SRQ, from which the target takes the PD.
		if s.domain, err = s.dev.NewXRCDomain(); s.keep(s.domain, err) != nil {
			return err
		}
		config.Domain, config.CQ = s.domain, s.cq
	case !s.SRQ || !s.receives():
		return nil
	}
	s.srq, err = s.pd.NewSRQ(config)
	return s.keep(s.srq, err)
}

// firstTarget returns the index of the QP that the peer's first lane sends to.
func (s *session) firstTarget() int {
	if s.Connection == XRC && (s.Bidirectional || s.Test.Latency) {
		return s.QPCount
	}
	return 0
}

func (s *session) acquireLanes() error {
	for i := range s.firstTarget() + s.QPCount {
		qp, err := s.pd.NewQP(s.qpConfig(i))
		if s.keep(qp, err) != nil {
			return err
		}
		s.qps, s.keys = append(s.qps, qp), append(s.keys, s.key(qp, i%s.QPCount))
		if s.Connection == UD {
			if err := qp.Activate(); err != nil {
				return err
			}
		}
	}
	if s.Multicast && s.receives() {
		s.keys[0].GID, s.keys[0].QPN = s.group(), wire.MulticastQPN
		return s.qps[0].Join(s.group())
	}
	return nil
}

func (s *session) qpConfig(index int) verbs.QPConfig {
	config := verbs.QPConfig{SendCQ: s.cq, SendDepth: 1, MaxBuffers: 1, MaxInline: s.Inline, Local: s.local, Standard: s.Standard, Paths: s.Paths}
	if s.posts() {
		config.SendDepth = s.SendDepth
	}
	switch s.Connection {
	case XRC:
		if index < s.firstTarget() || s.firstTarget() == 0 && s.client() {
			config.Type = verbs.XRCInitiator
			return config
		}
		return verbs.QPConfig{Type: verbs.XRCTarget, Domain: s.domain, Standard: s.Standard}
	case UC:
		config.Type = verbs.UC
	case UD:
		config.Type, config.QKey = verbs.UD, qKey
	case RC:
		config.Type = verbs.RC
	}
	config.RecvCQ, config.SRQ = s.cq, s.srq
	if s.srq == nil {
		config.RecvDepth = 1
		if s.receives() {
			config.RecvDepth = s.recvDepth
		}
	}
	return config
}

func (s *session) key(qp *verbs.QP, lane int) handshake.Key {
	mine := qp.Endpoint()
	key := handshake.Key{MaxReads: s.maxReads(), QPN: mine.QPN, PSN: mine.PSN, GID: s.local}
	exposed := s.sink
	if s.Test.fetches() {
		exposed = s.source
	}
	if exposed != nil && s.Test.Verb != Send {
		remote := exposed.Region().At(lane * s.laneSize)
		key.Addr, key.RKey = remote.Addr, remote.Key
	}
	if s.Connection == XRC {
		key.SRQ = s.srq.Number()
	}
	return key
}

func (s *session) maxReads() int { return cmp.Or(s.MaxReads, verbs.MaxReads) }

// group returns the multicast group that this end listens to. The ends of a
// ping-pong use two, or each would hear itself.
func (s *session) group() netip.Addr {
	group := cmp.Or(s.Group, defaultGroup6)
	if s.local.Is4() {
		group = cmp.Or(s.Group, defaultGroup4)
	}
	if s.client() {
		return group.Next()
	}
	return group
}

func (s *session) path(peer netip.Addr) verbs.Path {
	return verbs.Path{Local: s.local, Peer: peer, ServiceLevel: uint8(s.ServiceLevel), TrafficClass: uint8(s.TrafficClass)}
}

// connectLanes connects each QP to its twin among the peer's keys.
func (s *session) connectLanes(theirs []handshake.Key) error {
	if peer := theirs[0].GID; peer.Is4() != s.local.Is4() {
		return fmt.Errorf("this end uses %s and the peer %s: choose one IP version on both, with --ipv6 or -x", s.local, peer)
	}
	if s.Connection == UD {
		return nil
	}
	for i, qp := range s.qps {
		key := theirs[(i+s.firstTarget())%len(theirs)]
		peer := verbs.Endpoint{
			Addr: key.GID, QPN: key.QPN, PSN: key.PSN, MTU: s.terms.MTU,
			MaxReads: max(1, min(key.MaxReads, s.maxReads())), Extensions: s.extensions,
		}
		if err := qp.ConnectWith(peer, s.connectOptions(key.GID)); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) connectOptions(peer netip.Addr) verbs.ConnectOptions {
	options := verbs.ConnectOptions{Path: s.path(peer), MTU: s.terms.MTU}
	if s.Timeout != nil {
		options.Timeout = rdma.Timeout(s.timeoutCode())
	}
	return options
}
