/* SPDX-License-Identifier: MIT */
/* Claiming posted receives. */
#pragma once

#include "inbox.h"
#include "memory.h"

enum {
	RING_ORDER = sizeof(struct receive) - 1,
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
 * Makes p->next hold a receive from its receive_queue, which only finish_claim
 * takes off it. For an SRQ, the inbox's lock keeps other QPs out until then.
 */
STEP claim_receive(struct packet *p)
{
	struct recv_queue *queue = recv_queue(p, p->next.receive_queue);
	struct page_bytes *page;
	__u32 posted, index;
	__u64 ring, at;

	/* UC keeps the receive of a message that it abandoned. */
	if (p->next.holds_receive)
		return CLAIMED;
	if (!queue)
		return NOTHING_POSTED;
	if (queue->shared && open_inbox(p))
		return CLAIM_DROPPED;
	index = queue->claimed;
	posted = queue->known_posted;
	if ((__s32)(posted - index) <= 0)
		queue->known_posted = posted = READ_ONCE(queue->posted);
	LOAD_AFTER(posted, queue);
	ring = READ_ONCE(queue->ring);
	if (index == posted || !ring)
		return NOTHING_POSTED;

	index &= (1u << (ring & RING_ORDER)) - 1;
	at = ring + index * sizeof(struct receive);
	if (!(page = page_at(p->to.slot, at))) {
		COUNT(drop_bad_state);
		return CLAIM_DROPPED;
	}
	p->next.receive = *(struct receive *)(page->bytes + (at & (PAGE_BYTES - 1 - RING_ORDER)));
	p->next.holds_receive = true;
	p->plan.claims_receive = true;
	return CLAIMED;
}

static __always_inline void finish_claim(struct packet *p)
{
	struct recv_queue *queue = recv_queue(p, p->next.receive_queue);

	if (queue)
		WRITE_ONCE(queue->claimed, queue->claimed + 1);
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
