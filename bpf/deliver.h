/* SPDX-License-Identifier: MIT */
/* Finding a packet's QP, and the checks that every packet for it must pass. */
#pragma once

#include "commit.h"
#include "sequence.h"

enum {
	PKEY_FULL_MEMBER = 0x8000
};

static __always_inline bool pkeys_match(__u16 ours, __u16 theirs)
{
	return !((ours ^ theirs) & ~PKEY_FULL_MEMBER) && ours & ~PKEY_FULL_MEMBER &&
	       (ours | theirs) & PKEY_FULL_MEMBER;
}

/* Whether the packet's addresses are the path's, reversed. */
STAGE came_by(const struct packet *p NONNULL, const struct path *path NONNULL)
{
	const __u64 *got = (const __u64 *)p->datagram, *sent = (const __u64 *)path->network;
	const __u32 *got4 = (const __u32 *)got, *sent4 = (const __u32 *)sent;

	if (path->network[0] >> 4 != p->datagram[0] >> 4 || path->loopback != p->envelope.local)
		return false;
	if (!p->envelope.ipv6)
		return got4[3] == sent4[4] && got4[4] == sent4[3];
	return got[1] == sent[3] && got[2] == sent[4] && got[3] == sent[1] && got[4] == sent[2];
}

/* Finds the path that a packet of a connection came by, and what it says of migration. */
static __always_inline int check_peer(struct packet *p, const struct qp *qp)
{
	__u32 routing = READ_ONCE(qp->routing), notices = 0;
	bool migreq = p->h.flags & BTH_MIGREQ;

	LOAD_AFTER(routing, qp);
	if (p->envelope.local && p->envelope.caller != p->plan.slot &&
	    p->envelope.caller != qp->peer_qpn >> QP_INDEX_BITS)
		return DROP(wrong_peer);
	p->plan.path = routing & ROUTING_CURRENT;
	if (came_by(p, reply_path(p, qp))) {
		notices = migreq ? 0 : NOTICE_PEER_REARMED;
	} else {
		p->plan.path ^= 1;
		if (!(routing & ROUTING_ALTERNATE) || !migreq || !came_by(p, reply_path(p, qp)))
			return DROP(wrong_peer);
		notices = NOTICE_PEER_MIGRATED;
	}
	p->record.notices |= notices & READ_ONCE(qp->notices);
	return GO_ON;
}

/* Checks that the QP takes such a packet from this sender, and starts its record. */
STAGE admit(struct packet *p NONNULL, const struct qp *qp NONNULL, __u32 needed)
{
	__u32 accepts = READ_ONCE(qp->accepts);

	LOAD_AFTER(accepts, qp);
	if (!(accepts & needed))
		return qp->generation ? DROP(qp_state) : DROP(unknown_qp);
	if (p->h.op.operation != OP_CNP && p->h.opcode >> 5 != qp->service)
		return DROP(wrong_service);
	if (!pkeys_match(qp->pkey, p->h.pkey))
		return DROP(bad_pkey);
	p->record.generation = qp->generation;
	p->plan.pd = qp->pd;
	if (qp->service == SERVICE_UD)
		return GO_ON;
	return p->envelope.multicast ? DROP(wrong_service) : check_peer(p, qp);
}

/* Runs under the QP's lock. */
static __always_inline int respond(struct xdp_md *ctx, struct packet *p, struct qp *qp,
				   __u32 retired)
{
	int stop;

	if (admit(p, qp, ACCEPTS_REQUESTS))
		return STOP;
	if (qp->responder.failed)
		return DROP(qp_state);
	p->next = qp->responder;
	p->plan.behind = p->next.queued != retired;
	p->record.notices |= NOTICE_FIRST_REQUEST & READ_ONCE(qp->notices);

	if (qp->service == SERVICE_UD)
		stop = plan_datagram(p, qp);
	else if (qp->service == SERVICE_UC)
		stop = plan_unreliable(p, qp);
	else
		stop = plan_reliable(p, qp);
	if (!stop)
		stop = commit(ctx, p, qp);
	if (p->plan.holds_srq_lock)
		finish_claim(p, false);
	return stop;
}

/*
 * To revoke a key or a QP, the library changes its record and then waits for
 * every odd phase to move on. The lock's barriers order the phase around all
 * that is read or written in between.
 */
static __always_inline int deliver_request(struct xdp_md *ctx, struct packet *p, struct qp *qp)
{
	struct context *context = inner_element(&xr_contexts, p->plan.slot, 0);
	/* Read before the barrier, so that what was retired is seen to be done. */
	__u32 retired = READ_ONCE(qp->retired);
	__u64 *phase;
	int stop;

	if (!context)
		return DROP(unknown_qp);
	phase = &context->phases[bpf_get_smp_processor_id() % MAX_CPUS].count;
	WRITE_ONCE(*phase, *phase + 1);
	if (lock(&qp->lock)) {
		stop = respond(ctx, p, qp, retired);
		unlock(&qp->lock);
	} else {
		stop = DROP(lock_busy);
	}
	WRITE_ONCE(*phase, *phase + 1);
	return stop;
}

STAGE deliver(struct xdp_md *ctx, struct packet *p NONNULL, __u32 qpn)
{
	__u32 slot = qpn >> QP_INDEX_BITS, index = qpn % MAX_QPS;
	const struct owner *owner = element(&xr_owners, slot);
	struct qp *qp = inner_element(&xr_qps, slot, index);

	if (!owner || !owner->live || !qp)
		return DROP(unknown_qp);
	__builtin_memset(&p->plan, 0, sizeof(p->plan));
	__builtin_memset(&p->record, 0, sizeof(p->record));
	p->plan.slot = slot;
	p->record.qp = index;
	p->record.opcode = p->h.opcode;
	p->record.arrived_at = p->envelope.arrived_at;
	p->record.flags = p->envelope.congested ? FLAG_CONGESTED : 0;

	if (p->h.op.operation < OP_RESPONSE)
		return deliver_request(ctx, p, qp);
	if (admit(p, qp, p->h.op.operation == OP_CNP ? ~0 : ACCEPTS_RESPONSES))
		return STOP;
	return pass_response(p);
}

/* The packet was validated once. A QP that cannot take it loses only its own copy. */
static __always_inline int deliver_to_group(struct xdp_md *ctx, struct packet *p)
{
	const struct group *group = bpf_map_lookup_elem(&xr_groups, &p->envelope.dest);

	if (!group || p->h.dest_qpn != MULTICAST_QPN)
		return DROP(unknown_qp);
	for (__u32 i = 0; i < MAX_GROUP_MEMBERS && i < group->count; i++)
		deliver(ctx, p, group->qpns[i]);
	return GO_ON;
}

/* Handles the packet of length bytes, from BTH through pad, at offset in the datagram. */
static __always_inline int handle_packet(struct xdp_md *ctx, struct packet *p, __u32 offset,
					 __u32 length)
{
	if (parse_transport(p, offset, length))
		return STOP;
	return p->envelope.multicast ? deliver_to_group(ctx, p) : deliver(ctx, p, p->h.dest_qpn);
}
