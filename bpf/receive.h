/* SPDX-License-Identifier: MIT */
/* Claiming posted receives. */
#pragma once

#include "memory.h"

enum {
	RING_ORDER = sizeof(struct receive) - 1
};

enum claim {
	CLAIMED,
	NOTHING_POSTED,
	CLAIM_DROPPED
};

static __always_inline struct recv_queue *recv_queue(const struct packet *p, __u32 index)
{
	return inner_element(&xr_recv_queues, p->to.slot, index);
}

/*
 * Makes p->next hold a receive from its receive_queue. The queue itself changes
 * only in finish_claim, and an SRQ stays locked until then.
 */
STAGE claim_receive(struct packet *p NONNULL)
{
	struct recv_queue *queue = recv_queue(p, p->next.receive_queue);
	__u32 posted, index;
	__u64 ring;

	/* UC keeps the receive of a message that it abandoned. */
	if (p->next.holds_receive)
		return CLAIMED;
	if (!queue)
		return NOTHING_POSTED;
	p->plan.claim_queue = p->next.receive_queue;
	if (queue->shared) {
		if (!lock(p, &queue->lock)) {
			COUNT(drop_lock_busy);
			return CLAIM_DROPPED;
		}
		p->plan.holds_srq_lock = true;
	}
	posted = READ_ONCE(queue->posted);
	LOAD_AFTER(posted, queue);
	ring = READ_ONCE(queue->ring);
	index = queue->claimed;
	if (index == posted || !ring)
		return NOTHING_POSTED;

	index &= (1u << (ring & RING_ORDER)) - 1;
	if (!copy_in_page(p->to.slot, (ring & ~(__u64)RING_ORDER) + index * sizeof(struct receive),
			  &p->next.receive, sizeof(struct receive), sizeof(struct receive),
			  false)) {
		COUNT(drop_bad_state);
		return CLAIM_DROPPED;
	}
	p->next.holds_receive = true;
	p->plan.claims_receive = true;
	return CLAIMED;
}

/* Takes the receive off its queue if the packet was committed, and unlocks the queue. */
STEP finish_claim(struct packet *p, bool committed)
{
	struct recv_queue *queue = recv_queue(p, p->plan.claim_queue);

	if (!queue)
		return 0;
	if (committed && p->plan.claims_receive)
		WRITE_ONCE(queue->claimed, queue->claimed + 1);
	if (p->plan.holds_srq_lock)
		unlock(&queue->lock);
	p->plan.claims_receive = p->plan.holds_srq_lock = false;
	return 0;
}

/* Checks that length more bytes fit the held receive. Returns the fault, if any. */
STEP check_receive(struct packet *p, __u32 length)
{
	const struct recv_queue *queue = recv_queue(p, p->next.receive_queue);
	const struct receive *receive = &p->next.receive;
	__u32 offset = p->next.received;

	if (!queue || receive->kind == RECEIVE_INVALID)
		return FAULT_BAD_RECEIVE;
	if (length > receive->length - offset)
		return FAULT_SEND_TOO_LONG;
	if (!length)
		return FAULT_NONE;

	p->plan.pd = queue->pd;
	if (receive->kind == RECEIVE_SCATTERED)
		p->plan.needs_library = true;
	else if (check_key(p, receive->key, receive->address, receive->length, ACCESS_LOCAL_WRITE))
		return FAULT_BAD_RECEIVE;
	p->plan.target += offset;
	p->record.action = ACTION_RECEIVE;
	p->record.address = offset;
	p->record.recv_queue = p->next.receive_queue;
	p->record.recv_slot = receive->slot;
	p->next.received += length;
	return FAULT_NONE;
}

/* Hands the held receive back to the library, whether it is full or has failed. */
static __always_inline void complete_receive(struct packet *p)
{
	struct record *r = &p->record;

	r->flags |= FLAG_COMPLETES | (p->h.flags & BTH_SOLICITED ? FLAG_SOLICITED : 0);
	r->recv_queue = p->next.receive_queue;
	r->recv_slot = p->next.receive.slot;
	r->message_length = p->next.received;
	r->immediate = p->h.immediate;
	p->next.holds_receive = false;
}
