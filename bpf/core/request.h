/* SPDX-License-Identifier: MIT */
/*
 * The checks on a request that has the expected PSN. They write only to the
 * workspace, and return a fault or one of the two outcomes below.
 */
#pragma once

#include "receive.h"

enum {
	NOT_READY = 0x100,
	DROPPED
};

static __always_inline int need_receive(struct packet *p)
{
	int claim = claim_receive(p);

	return claim == CLAIMED ? FAULT_NONE : claim == NOTHING_POSTED ? NOT_READY : DROPPED;
}

STEP check_send(struct packet *p)
{
	const struct headers *h = &p->h;
	int fault = need_receive(p);

	if (!fault)
		fault = check_receive(p, span_length(h));
	if (fault || !h->op.last)
		return fault;
	complete_receive(p);
	if (h->op.ieth) {
		/* The data has been delivered either way, so a bad key draws no NAK. */
		p->plan.invalidates = may_invalidate(p, h->immediate);
		if (!p->plan.invalidates) {
			p->record.fault = FAULT_BAD_INVALIDATE;
			p->next.failed = true;
		}
	}
	return FAULT_NONE;
}

/* The key must cover all that is to come, so a bad range changes no byte. */
STEP check_write(struct packet *p)
{
	const struct headers *h = &p->h;
	struct responder *next = &p->next;
	__u32 length = span_length(h);
	int fault;

	if (h->op.first) {
		next->address = h->address;
		next->key = h->key;
		next->remaining = h->length;
	}
	if (h->op.imm && (fault = need_receive(p)))
		return fault;
	if (next->remaining > MAX_MESSAGE ||
	    (h->op.last ? length != next->remaining : length >= next->remaining))
		return FAULT_LENGTH;
	if (length) {
		fault = check_key(p, next->key, next->address, next->remaining,
				  ACCESS_REMOTE_WRITE);
		if (fault)
			return fault;
		p->record.action = ACTION_WRITE;
		p->record.address = next->address;
	}
	next->address += length;
	next->remaining -= length;
	next->received += length;
	if (h->op.imm)
		complete_receive(p);
	return FAULT_NONE;
}

/* Also checks a duplicate, which reads memory again (IBA 9.4.4). */
STEP check_read(struct packet *p)
{
	const struct headers *h = &p->h;
	int fault;

	if (h->length > MAX_MESSAGE)
		return FAULT_LENGTH;
	if (h->length && (fault = check_key(p, h->key, h->address, h->length, ACCESS_REMOTE_READ)))
		return fault;
	p->plan.needs_library |= h->length > MAX_INSTANT_READ;
	p->record.reply = REPLY_READ;
	p->record.address = h->address;
	p->record.read_length = h->length;
	return FAULT_NONE;
}

/* An MR's IOVA need not be aligned as its memory is, so both addresses count. */
static __always_inline int check_word(struct packet *p, __u32 rights)
{
	int fault = p->h.address % 8 ? FAULT_MISALIGNED
				     : check_key(p, p->h.key, p->h.address, 8, rights);

	p->record.address = p->h.address;
	return fault ?: p->plan.target % 8 ? FAULT_MISALIGNED : FAULT_NONE;
}

STAGE check_atomic(struct packet *p)
{
	NOT_NULL(p);

	struct record *r = &p->record;

	r->action = ACTION_ATOMIC;
	r->reply = REPLY_ATOMIC;
	r->operand = p->h.operand;
	r->compare = p->h.compare;
	r->replay_slot = p->next.next_replay++ % MAX_READS;
	return check_word(p, ACCESS_REMOTE_ATOMIC);
}

STAGE check_atomic_write(struct packet *p)
{
	NOT_NULL(p);

	if (p->h.length != 8 || p->h.payload_length != 8)
		return FAULT_LENGTH;
	p->record.action = ACTION_WRITE;
	p->record.reply = REPLY_READ;
	return check_word(p, ACCESS_REMOTE_WRITE);
}

/*
 * Every earlier write is visible by the time a reply may leave, so only
 * persistence leaves anything to do.
 */
STAGE check_flush(struct packet *p, const struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	const struct headers *h = &p->h;
	const struct key *k = key_record(p, h->key);
	__u32 selectivity = h->flush_scope & FLUSH_SELECTIVITY, rights = 0, length = h->length;
	struct record *r = &p->record;
	int fault;

	if (h->flush_scope & FLUSH_GLOBAL)
		rights |= ACCESS_FLUSH_GLOBAL;
	if (h->flush_scope & FLUSH_PERSISTENT)
		rights |= ACCESS_FLUSH_PERSISTENT;
	if (!rights || selectivity > FLUSH_WHOLE_REGION)
		return FAULT_OPCODE;
	if ((qp->access & rights) != rights)
		return FAULT_DISABLED;
	r->address = h->address;
	r->operand = length;
	if (selectivity == FLUSH_WHOLE_REGION && k) {
		r->address = k->iova;
		length = 0;
	}
	if ((fault = check_key(p, h->key, r->address, length, rights)))
		return fault;
	/* Only now does the record hold still. */
	if (selectivity == FLUSH_WHOLE_REGION && k) {
		r->address = READ_ONCE(k->iova);
		r->operand = READ_ONCE(k->length);
	}
	p->plan.needs_library = rights & ACCESS_FLUSH_PERSISTENT ? true : false;
	r->action = p->plan.needs_library ? ACTION_SYNC : ACTION_NONE;
	r->reply = REPLY_READ;
	return FAULT_NONE;
}

/* Finds where receives come from and in which PD keys count. XRC says so per message. */
STEP select_queue(struct packet *p, const struct qp *qp)
{
	const struct recv_queue *srq;

	if (!p->h.op.xrceth) {
		p->next.receive_queue = qp->recv_queue;
		return FAULT_NONE;
	}
	srq = recv_queue(p, p->h.srq);
	if (!srq || !READ_ONCE(srq->ring) || srq->xrc_domain != qp->pd ||
	    (p->next.operation && p->h.srq != p->next.receive_queue))
		return FAULT_BAD_SRQ;
	if (!p->next.operation)
		p->next.receive_queue = p->h.srq;
	p->plan.pd = srq->pd;
	return FAULT_NONE;
}

/* Every packet of a message but the last carries a full MTU (IBA 9.7.4.1.6). */
static __always_inline bool fits_opcode(const struct headers *h, __u32 mtu)
{
	if (!h->op.has_payload)
		return !h->payload_length;
	if (h->payload_length > mtu || h->payload_length > MAX_PAYLOAD)
		return false;
	return h->op.last ? h->op.first || h->payload_length : h->payload_length == mtu;
}

/* In the standard's order: opcode sequence (IBA 9.7.4.1.3), permission, resources, length, key. */
STEP check_request(struct packet *p, const struct qp *qp)
{
	const struct opcode *op = &p->h.op;
	struct responder *next = &p->next;
	int fault;

	if (!op->operation || next->operation != (op->first ? OP_UNDEFINED : op->operation))
		return FAULT_OPCODE;
	if ((qp->access & op->rights) != op->rights)
		return FAULT_DISABLED;
	if ((fault = select_queue(p, qp)))
		return fault;
	if (op->operation >= OP_READ) {
		if (next->reads_queued - READ_ONCE(qp->reads_retired) >= qp->max_reads)
			return FAULT_TOO_MANY_READS;
		p->record.flags |= FLAG_TAKES_READ_SLOT;
	}
	if (!fits_opcode(&p->h, qp->mtu))
		return FAULT_LENGTH;
	if (op->first)
		next->received = 0;
	next->operation = op->last ? OP_UNDEFINED : op->operation;

	switch (op->operation) {
	case OP_SEND:
		return check_send(p);
	case OP_WRITE:
		return check_write(p);
	case OP_READ:
		return check_read(p);
	case OP_FLUSH:
		return check_flush(p, qp);
	case OP_ATOMIC_WRITE:
		return check_atomic_write(p);
	default:
		return check_atomic(p);
	}
}
