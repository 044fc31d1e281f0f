package verbs

import (
	"sync/atomic"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// MigrationState is where a QP is in automatic path migration. The values are
// those of libibverbs.
type MigrationState uint8

const (
	// Migrated is the state with no alternate path in play. Setting it on an
	// Armed QP moves the connection at once.
	Migrated MigrationState = iota
	// Rearm offers migration to the peer. Set it once an AltPath is loaded.
	Rearm
	// Armed follows when the peer has done the same. The QP then moves to the
	// alternate path when its retries run out, or when the peer does.
	Armed
)

const migrationNotices = uint32(maps.NoticePeerRearmed | maps.NoticePeerMigrated)

// path returns the path in use, or nil.
func (qp *QP) path() *path { return qp.paths[qp.current] }

// setPath makes p, which may be nil, the QP's path or its alternate.
func (qp *QP) setPath(which uint32, p *path) {
	qp.dev.dropPath(qp.paths[which])
	qp.paths[which] = p
	if p != nil {
		p.qp, p.sourcePort = qp, wire.SourcePort(p.FlowLabel, qp.number, qp.attr.PeerQPN)
		p.ecn = qp.controller != nil
		p.build()
	}
}

// sharePath gives XDP the template. If a neighbour changes under a running
// program, a torn copy costs one reply.
func (qp *QP) sharePath(p *path) {
	which := qp.current
	if p != qp.path() {
		which ^= 1
	}
	qp.shared.Paths[which] = maps.NewPath(&p.template, p.route.VLAN != 0, p.route.Loopback)
}

func (qp *QP) loadAlternate(p *path) {
	// XDP must not match packets against half of it.
	atomic.StoreUint32(&qp.shared.Routing, qp.current)
	qp.dev.state.Quiesce()
	qp.setPath(qp.current^1, p)
	qp.shareRouting()
}

func (qp *QP) shareRouting() {
	routing := qp.current
	if qp.attr.Migration != Migrated {
		routing |= maps.RoutingAlternate
	}
	atomic.StoreUint32(&qp.shared.Routing, routing)
}

func (qp *QP) setMigration(state MigrationState) {
	switch {
	case state == Rearm:
		qp.attr.Migration = Rearm
		atomic.OrUint32(&qp.shared.Notices, migrationNotices)
		qp.shareRouting()
	case state == Migrated && qp.attr.Migration == Armed:
		qp.migrate()
	case state == Migrated:
		qp.attr.Migration = Migrated
		qp.shareRouting()
	}
}

// migrate moves to the alternate path. Packets carry MigReq from now on, which
// makes the peer follow.
func (qp *QP) migrate() {
	qp.current ^= 1
	qp.attr.Migration = Migrated
	atomic.AndUint32(&qp.shared.Notices, ^migrationNotices)
	atomic.StoreUint32(&qp.shared.Routing, qp.current|maps.RoutingFormer)
	qp.setPath(qp.current^1, nil)
	qp.requester.Migrate()
	qp.dev.counters.PathMigrations++
	qp.raise(EventPathMigrated)
}
