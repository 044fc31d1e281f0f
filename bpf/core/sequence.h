/* SPDX-License-Identifier: MIT */
/* What each service makes of a request's PSN, and of a check that fails. */
#pragma once

#include "early.h"
#include "request.h"

/* Replaces whatever was planned with a bare ACK or NAK. */
static __always_inline void only_answer(struct packet *p, __u8 syndrome, __u32 psn)
{
	struct record *r = &p->record;

	r->action = ACTION_NONE;
	r->reply = REPLY_ACK;
	r->syndrome = syndrome;
	r->psn = psn;
	r->read_length = 0;
	r->flags &= ~FLAG_TAKES_READ_SLOT;
	p->plan.needs_library = false;
}

/* Returns the NAK code for a fault (IBA 9.7.5.2.2). */
STAGE nak_for(__u32 fault)
{
	switch (fault) {
	case FAULT_UNKNOWN_KEY:
	case FAULT_RIGHTS:
	case FAULT_RANGE:
		COUNT(nak_remote_access);
		return SYNDROME_ACCESS;
	case FAULT_BAD_RECEIVE:
		COUNT(nak_remote_operation);
		return SYNDROME_OPERATION;
	default:
		COUNT(nak_invalid_request);
		return fault == FAULT_BAD_SRQ ? SYNDROME_INVALID_XRC : SYNDROME_INVALID_REQUEST;
	}
}

/* Stops the responder (IBA 9.9.3). The library moves the QP to the error state. */
static __always_inline void fail(struct packet *p, __u32 fault)
{
	p->record.action = ACTION_NONE;
	p->record.fault = fault;
	p->plan.needs_library = false;
	p->next.failed = true;
	if (p->next.holds_receive)
		complete_receive(p);
}

/* A READ takes a PSN for each packet of its response (IBA 9.7.3.1). */
static __always_inline __u32 psns_taken(const struct packet *p, const struct qp *qp)
{
	if (p->h.op.operation == OP_READ && p->h.length)
		return (p->h.length - 1) / qp->mtu + 1;
	return 1 + p->h.followers;
}

STEP plan_expected(struct packet *p, const struct qp *qp)
{
	struct responder *next = &p->next;
	int outcome = check_request(p, qp);
	__u32 taken;

	if (outcome == DROPPED)
		return STOP;
	if (outcome == NOT_READY) { /* IBA 9.7.5.2.8 */
		COUNT(nak_rnr);
		*next = qp->responder;
		next->nak_sent = true;
		only_answer(p, SYNDROME_RNR | (qp->min_rnr_timer & 0x1f), p->h.psn);
		return GO_ON;
	}
	if (outcome) {
		fail(p, outcome);
		only_answer(p, nak_for(outcome), p->h.psn);
		return GO_ON;
	}
	next->nak_sent = false;
	taken = psns_taken(p, qp);
	next->expected_psn = psn_add(p->h.psn, taken);
	next->laps += next->expected_psn < p->h.psn;
	next->msn = psn_add(next->msn, p->h.op.last);
	/* The requester waits to hear that a hole has been filled. */
	if (!p->record.reply && (p->h.ack_wanted || next->early_span))
		p->record.reply = REPLY_ACK;
	next->early_span -= next->early_span < taken ? next->early_span : taken;
	return GO_ON;
}

/* Finds the newest atomic with the PSN, and returns its slot or -1. */
STAGE find_replay(const struct qp *qp, __u32 psn)
{
	NOT_NULL(qp);

	for (__u32 age = 1; age <= MAX_READS; age++) {
		__u32 slot = (qp->responder.next_replay - age) % MAX_READS;

		if (qp->replay_psns[slot] == psn + 1)
			return slot;
	}
	return -1;
}

/* A duplicate is answered again and changes nothing (IBA 9.7.5.1.4). */
STAGE plan_duplicate(struct packet *p, const struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	__u32 age = (p->next.expected_psn - p->h.psn) & PSN_MASK;
	struct record *r = &p->record;
	int found;

	COUNT(duplicate_requests);
	r->flags |= FLAG_DUPLICATE;
	switch (p->h.op.operation) {
	case OP_SEND:
	case OP_WRITE:
		if (p->plan.behind && p->next.ack_queued)
			return STOP;
		only_answer(p, SYNDROME_ACK, psn_add(p->next.expected_psn, -1));
		return GO_ON;
	case OP_READ:
		if (psns_taken(p, qp) > age || !(qp->access & ACCESS_REMOTE_READ))
			return DROP(stale_duplicate);
		if (p->h.op.xrceth) {
			const struct recv_queue *srq = recv_queue(p, p->h.srq);

			if (!srq || srq->xrc_domain != qp->pd)
				return DROP(stale_duplicate);
			p->plan.pd = srq->pd;
		}
		/* The network may have held it until its key was gone, so the QP lives on. */
		if ((found = check_read(p)))
			only_answer(p, nak_for(found), p->h.psn);
		return GO_ON;
	case OP_COMPARE_SWAP:
	case OP_FETCH_ADD:
		if ((found = find_replay(qp, p->h.psn)) < 0)
			return DROP(stale_duplicate);
		r->reply = REPLY_ATOMIC;
		r->replay_slot = found;
		return GO_ON;
	case OP_FLUSH:
	case OP_ATOMIC_WRITE:
		r->reply = REPLY_READ;
		return GO_ON;
	default:
		return DROP(stale_duplicate);
	}
}

/* Keeps an early packet if there is room, and tells the requester either way. */
STAGE plan_early(struct packet *p, const struct qp *qp, __u32 ahead)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	struct responder *next = &p->next;
	__u32 taken = psns_taken(p, qp), end = psn_add(p->h.psn, taken), run = 0;

	if (taken > MAX_EARLY || ahead > MAX_EARLY - taken)
		return DROP(out_of_sequence);
	if (p->h.train_at || keep_early(p)) {
		COUNT(drop_out_of_sequence);
	} else {
		COUNT(early_kept);
		run = taken + (p->h.psn == next->run_end ? next->run_length : 0);
		next->run_length = run = run < ahead + taken ? run : ahead + taken;
		next->run_end = end;
		next->early_in_process = p->envelope.in_process;
		if (next->early_span < ahead + taken)
			next->early_span = ahead + taken;
	}
	only_answer(p, SYNDROME_ACK, psn_add(next->expected_psn, -1));
	p->record.reply = REPLY_SELECTIVE;
	p->record.operand = (__u64)(SELECTIVE_VERSION << 24 | psn_add(end, -1)) << 32 | run;
	return GO_ON;
}

/* A PSN is the expected one, a duplicate, or past a gap that draws one NAK (IBA 9.7.4.1.2). */
STEP plan_reliable(struct packet *p, const struct qp *qp)
{
	__u32 ahead = (p->h.psn - p->next.expected_psn) & PSN_MASK;

	p->record.psn = p->h.psn;
	p->record.syndrome = SYNDROME_ACK;
	if (!ahead)
		return plan_expected(p, qp);
	if (ahead >= PSN_HALF)
		return plan_duplicate(p, qp);
	if (qp->extensions & EXTENSION_SELECTIVE && !p->next.nak_sent)
		return plan_early(p, qp, ahead);

	COUNT(drop_out_of_sequence);
	if (p->next.nak_sent)
		return STOP;
	COUNT(nak_sequence);
	p->next.nak_sent = true;
	only_answer(p, SYNDROME_SEQUENCE, p->next.expected_psn);
	return GO_ON;
}

/* Without a requester to tell, only a fault of the receiver's own stops the QP. */
static __always_inline int settle_unreliable(struct packet *p, int outcome)
{
	switch (outcome) {
	case FAULT_NONE:
		return GO_ON;
	case FAULT_BAD_RECEIVE:
		fail(p, outcome);
		return GO_ON;
	case NOT_READY:
		return DROP(no_receive);
	case DROPPED:
		return STOP;
	default:
		return DROP(invalid_unreliable);
	}
}

/* UC takes the PSN of a message's first packet, and drops a message with a gap (IBA 9.8.2.2.1). */
STAGE plan_unreliable(struct packet *p, struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	/* Unless this packet is committed, the message under way is over. */
	qp->responder.operation = OP_UNDEFINED;
	if (p->h.op.first)
		p->next.operation = OP_UNDEFINED;
	else if (p->h.psn != p->next.expected_psn || !p->next.operation)
		return DROP(out_of_sequence);
	p->next.expected_psn = psn_add(p->h.psn, 1 + p->h.followers);
	return settle_unreliable(p, check_request(p, qp));
}

/* The library places every datagram: it has to report each one anyway. */
STAGE plan_datagram(struct packet *p, const struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	int outcome;

	if (p->h.op.operation != OP_SEND || !fits_opcode(&p->h, MAX_PAYLOAD))
		return DROP(invalid_unreliable);
	if (p->h.qkey != qp->qkey) /* IBA 9.6.1.5.1 */
		return DROP(bad_qkey);
	p->next.receive_queue = qp->recv_queue;
	p->next.received = 0;
	outcome = need_receive(p) ?: check_receive(p, GRH_LEN + p->h.payload_length);
	if (!outcome) {
		complete_receive(p);
		p->record.source_qpn = p->h.source_qpn;
		p->record.operand = p->envelope.congested ? p->envelope.sender : 0;
		p->plan.needs_library = p->plan.may_ack_early = true;
	}
	return settle_unreliable(p, outcome);
}
