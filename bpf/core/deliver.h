/* SPDX-License-Identifier: MIT */
/* Finding a packet's QP, and the checks that every packet for it must pass. */
#pragma once

#include "commit.h"
#include "sequence.h"

/* The same valid partition, of which at least one end is a full member (IBA 10.9.3). */
static __always_inline bool pkeys_match(__u16 ours, __u16 theirs)
{
	return !((ours ^ theirs) & ~PKEY_FULL_MEMBER) && ours & ~PKEY_FULL_MEMBER &&
	       (ours | theirs) & PKEY_FULL_MEMBER;
}

/* Whether the packet's addresses are the path's, reversed. */
STEP came_by(const struct packet *p, const struct path *path)
{
	const __u64 *got = (const __u64 *)p->datagram, *sent = (const __u64 *)path->network;
	const __u32 *got4 = (const __u32 *)got, *sent4 = (const __u32 *)sent;

	if (path->network[0] >> 4 != p->datagram[0] >> 4 || path->loopback != p->envelope.local)
		return false;
	if (!p->envelope.ipv6)
		return got4[3] == sent4[4] && got4[4] == sent4[3];
	return got[1] == sent[3] && got[2] == sent[4] && got[3] == sent[1] && got[4] == sent[2];
}

/* Finds the path that a connection's packet came by, and heeds its MigReq (IBA 17.2.8.1). */
static __always_inline int check_peer(struct packet *p, const struct qp *qp)
{
	__u32 routing = READ_ONCE(qp->routing), notices = 0;
	bool migreq = p->h.flags & BTH_MIGREQ;

	LOAD_AFTER(routing, qp);
	if (p->envelope.local && p->envelope.caller != p->to.slot &&
	    p->envelope.caller != qp->peer_qpn >> QP_INDEX_BITS)
		return DROP(wrong_peer);
	p->to.path = routing & ROUTING_CURRENT;
	if (came_by(p, reply_path(p, qp))) {
		notices = migreq ? 0 : NOTICE_PEER_REARMED;
	} else if (routing & ROUTING_FORMER) {
		if (!came_by(p, p->to.path ? &qp->paths[0] : &qp->paths[1]))
			return DROP(wrong_peer);
		p->to.by_former_path = true;
	} else {
		p->to.path ^= 1;
		if (!(routing & ROUTING_ALTERNATE) || !migreq || !came_by(p, reply_path(p, qp)))
			return DROP(wrong_peer);
		notices = NOTICE_PEER_MIGRATED;
	}
	p->to.notices = (notices | p->to.notices) & READ_ONCE(qp->notices);
	return GO_ON;
}

static __always_inline bool takes_opcode(const struct qp *qp, const struct headers *h)
{
	switch (h->op.operation) {
	case OP_CNP:
		return true;
	case OP_OFFER:
		return qp->offered & EXTENSION_OFFERS;
	case OP_SELECTIVE_ACK:
		return (qp->extensions | qp->offered) & EXTENSION_SELECTIVE;
	case OP_REQUEST_BUNDLE:
	case OP_RESPONSE_BUNDLE:
		return (qp->extensions | qp->offered) & EXTENSION_BUNDLES;
	default:
		return h->opcode >> 5 == qp->service;
	}
}

/* Checks that the QP takes such a frame from this sender (IBA 9.6.1.1). */
STEP admit(struct packet *p, const struct qp *qp, __u32 needed)
{
	__u32 accepts = READ_ONCE(qp->accepts);

	LOAD_AFTER(accepts, qp);
	if (!(accepts & needed))
		return qp->report.exists ? DROP(qp_state) : DROP(unknown_qp);
	if (!takes_opcode(qp, &p->h))
		return DROP(wrong_service);
	if (!pkeys_match(qp->pkey, p->h.pkey))
		return DROP(bad_pkey);
	p->to.generation = qp->generation;
	p->to.pd = qp->pd;
	p->to.notices = p->to.by_former_path = 0;
	if (qp->service == SERVICE_UD)
		return GO_ON;
	if (needed == ACCEPTS_REQUESTS)
		p->to.notices = NOTICE_FIRST_REQUEST;
	return p->envelope.multicast ? DROP(wrong_service) : check_peer(p, qp);
}

static __always_inline void start_record(struct packet *p)
{
	struct record *r = &p->record;

	__builtin_memset(r, 0, sizeof(*r));
	r->qp = p->to.qpn % MAX_QPS;
	r->generation = p->to.generation;
	r->notices = p->to.notices;
	r->opcode = p->h.opcode;
	r->flags = p->envelope.congested ? FLAG_CONGESTED : 0;
}

/* Handles the request that has just been parsed, under the QP's lock. */
STEP respond(struct packet *p, struct qp *qp)
{
	int stop;

	if (qp->responder.failed)
		return DROP(qp_state);
	if (!qp->first_psn)
		qp->first_psn = p->h.psn + 1;
	start_record(p);
	p->record.lane = p->to.lane;
	p->next = qp->responder;
	p->plan = (struct plan){.pd = p->to.pd, .behind = p->next.queued != p->to.retired};

	if (qp->service == SERVICE_UD)
		stop = plan_datagram(p, qp);
	else if (qp->service == SERVICE_UC)
		stop = plan_unreliable(p, qp);
	else
		stop = plan_reliable(p, qp);
	return stop ?: commit(p, qp);
}

/* Parses the next request: of the bundle, or else an early one that waited for the frame. */
STEP next_request(struct packet *p, const struct qp *qp)
{
	__u32 at = MAX_DATAGRAM, length = 0;

	/* In a group, the next member still needs the packet as it was parsed. */
	if (p->envelope.multicast)
		return STOP;
	if (p->envelope.left)
		length = take_bundled(p, &at);
	else if (qp->responder.early_span)
		length = take_early(p, &qp->responder);
	if (!length || parse_transport(p, at, length))
		return STOP;
	return at < MAX_DATAGRAM ? check_bundled(p, qp->service, false) : GO_ON;
}

/* Responds to the packet that has been parsed, and parses the next. */
STAGE request_step(struct packet *p, struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	if (p->h.op.operation != OP_REQUEST_BUNDLE)
		respond(p, qp);
	else if (open_bundle(p))
		return STOP;
	return next_request(p, qp);
}

/*
 * Answers change their source port as the requests do. So the requester alone picks the
 * routes of both, and a peer that keeps to one port sees one.
 */
static __always_inline void find_lane(struct packet *p, struct qp *qp)
{
	__u8 port = p->datagram[bth_offset(p->envelope.ipv6) - UDP_LEN + 1];

	if (!qp->first_psn)
		qp->responder.first_port = port;
	p->to.lane = qp->service == SERVICE_UD ? 0 : (port ^ qp->responder.first_port) % MAX_LANES;
}

/* Goes through a bundle's header, its packets, and all that waited for them. */
STEP respond_to_all(struct packet *p, struct qp *qp)
{
	find_lane(p, qp);
	for (int step = 0; step < 1 + MAX_BUNDLE_PACKETS + MAX_EARLY; step++)
		if (request_step(p, qp))
			break;
	return GO_ON;
}

/*
 * To revoke a key or a QP, the library changes its record and then waits for
 * every odd phase to move on. The lock's barriers order the phase around all
 * that is read or written in between.
 */
STEP deliver_requests(struct packet *p, struct context *context, struct qp *qp)
{
	__u64 *phase;

	p->to.retired = READ_ONCE(qp->retired);
	phase = &context->phases[bpf_get_smp_processor_id() % MAX_CPUS].count;
	/* This run has interrupted one of another program, as a takeover leaves in applications. */
	if (*phase % 2)
		return DROP(lock_busy);
	WRITE_ONCE(*phase, *phase + 1);
	if (lock(p, &qp->lock)) {
		if (!admit(p, qp, ACCEPTS_REQUESTS))
			respond_to_all(p, qp);
		close_inbox(p);
		unlock(&qp->lock);
	} else {
		COUNT(drop_lock_busy);
	}
	WRITE_ONCE(*phase, *phase + 1);
	return GO_ON;
}

/* Passes on the response that has been parsed, and parses the next. */
STAGE response_step(struct packet *p, const struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	__u32 at = 0, length;

	if (p->h.op.operation != OP_RESPONSE_BUNDLE) {
		start_record(p);
		pass_response(p);
	}
	if (!p->envelope.left)
		return STOP;
	length = take_bundled(p, &at);
	return !length || parse_transport(p, at, length) || check_bundled(p, qp->service, true);
}

STEP deliver_responses(struct packet *p, struct qp *qp)
{
	bool for_either_half = p->h.op.operation == OP_CNP || p->h.op.operation == OP_OFFER;

	if (admit(p, qp, for_either_half ? ~0 : ACCEPTS_RESPONSES) ||
	    (p->h.op.operation == OP_RESPONSE_BUNDLE && open_bundle(p)))
		return STOP;
	for (int step = 0; step < 1 + MAX_BUNDLE_PACKETS; step++)
		if (response_step(p, qp))
			break;
	return close_inbox(p);
}

/* Whether a slot has a context, and that a process. */
static __always_inline bool serves(const struct owner *owner, const struct context *context)
{
	return owner && owner->live && context && !(READ_ONCE(context->liveness) & OWNER_DIED);
}

STAGE deliver(struct packet *p, __u32 qpn)
{
	NOT_NULL(p);

	__u32 slot = qpn >> QP_INDEX_BITS;
	const struct owner *owner = element(&xr_owners, slot);
	struct context *context = inner_element(&xr_contexts, slot, 0);
	struct qp *qp = inner_element(&xr_qps, slot, qpn % MAX_QPS);

	if (!serves(owner, context) || !qp)
		return DROP(unknown_qp);
	p->to.qpn = qpn;
	p->to.slot = slot;
	if (p->h.op.operation < OP_RESPONSE)
		return deliver_requests(p, context, qp);
	return deliver_responses(p, qp);
}

/* The packet was validated once. A QP that cannot take it loses only its own copy. */
STEP deliver_to_group(struct packet *p)
{
	/* Linux 6.1 takes no key from behind a stage's argument. */
	struct gid dest = p->envelope.dest;
	const struct group *group = bpf_map_lookup_elem(&xr_groups, &dest);

	if (!group || p->h.dest_qpn != MULTICAST_QPN)
		return DROP(unknown_qp);
	if (!p->h.op.deth)
		return DROP(wrong_service);
	for (__u32 i = 0; i < MAX_GROUP_MEMBERS && i < group->count; i++)
		deliver(p, group->qpns[i]);
	return GO_ON;
}
