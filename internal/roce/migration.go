package roce

import (
	"github.com/xroce/xroce/internal/rdma"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

const migrationNotices = maps.NoticePeerRearmed | maps.NoticePeerMigrated

// pathPair is a QP's path and its alternate, with the state of automatic path
// migration (IBA 17.2.8).
type pathPair struct {
	qp        *QP
	both      [2]*path
	inUse     uint32
	migration rdma.MigrationState
}

// current and alternate return nil if there is no such path.
func (pp *pathPair) current() *path   { return pp.both[pp.inUse] }
func (pp *pathPair) alternate() *path { return pp.both[pp.inUse^1] }

// set replaces one of the two with p, which may be nil.
func (pp *pathPair) set(which uint32, p *path) {
	if old := pp.both[which]; old != nil {
		old.Release()
	}
	pp.both[which] = p
	if p != nil {
		qp := pp.qp
		p.qp = qp
		p.sourcePort = wire.SourcePort(p.vector.FlowLabel, qp.Number, qp.Attr.PeerQPN)
		p.ecn = qp.flow.controller != nil
		p.build()
	}
}

func (pp *pathPair) setCurrent(p *path) { pp.set(pp.inUse, p) }

func (pp *pathPair) setAlternate(p *path) {
	// The responder must not match packets against half of it.
	pp.qp.record.SetRouting(pp.inUse)
	pp.qp.dev.state.Quiesce()
	pp.set(pp.inUse^1, p)
	pp.shareRouting()
}

func (pp *pathPair) reset() {
	pp.set(0, nil)
	pp.set(1, nil)
	pp.migration = rdma.Migrated
}

// share gives the responder the template of one of the two.
func (pp *pathPair) share(p *path) {
	which := pp.inUse
	if p != pp.current() {
		which ^= 1
	}
	p.template.SetLane(0)
	shared := maps.NewPath(&p.template, p.route.VLAN != 0, pp.qp.dev.out.bypassesNetwork(p))
	shared.Blocked = p.route.Blocked
	pp.qp.record.SetPath(which, shared)
}

func (pp *pathPair) shareRouting() {
	routing := pp.inUse
	if pp.migration != rdma.Migrated {
		routing |= maps.RoutingAlternate
	}
	pp.qp.record.SetRouting(routing)
}

func (pp *pathPair) setMigration(state rdma.MigrationState) {
	if state == rdma.Migrated && pp.migration == rdma.Armed {
		pp.migrate()
		return
	}
	pp.migration = state
	if state == rdma.Rearm {
		pp.qp.record.AskNotices(migrationNotices)
	}
	pp.shareRouting()
}

// heed follows what the peer's MigReq bit has said.
func (pp *pathPair) heed(notices uint8) {
	if notices&maps.NoticePeerRearmed != 0 && pp.migration == rdma.Rearm {
		pp.migration = rdma.Armed
	}
	if notices&maps.NoticePeerMigrated != 0 && pp.migration != rdma.Migrated {
		pp.migrate()
		pp.qp.sender.advance()
	}
}

// migrate moves to the alternate path. Packets carry MigReq from now on, which
// makes the peer follow.
func (pp *pathPair) migrate() {
	qp := pp.qp
	pp.inUse ^= 1
	pp.migration = rdma.Migrated
	qp.record.ClearNotices(migrationNotices)
	qp.record.SetRouting(pp.inUse | maps.RoutingFormer)
	pp.set(pp.inUse^1, nil)
	qp.sender.Migrate()
	qp.dev.counters.PathMigrations++
	qp.Raise(rdma.EventPathMigrated)
}
