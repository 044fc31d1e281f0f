/* SPDX-License-Identifier: MIT */
/*
 * The ring from the responder to the library. A frame holds it from its first record to its
 * end, so a bundle pays for one lock and one barrier.
 */
#pragma once

#include "copy.h"

enum {
	/* The rest is kept for responses, which is more than a context ever awaits. */
	INBOX_REQUEST_SHARE = INBOX_BYTES / 4 * 3,
	INBOX_RESPONSE_SHARE = INBOX_BYTES - MAX_ENTRY,
	/* Past this the library has fallen behind: wake it, and let it pace the ACKs. */
	INBOX_BACKLOG = INBOX_BYTES / 4,
	/* This much of the ring stays in the caches and the TLB. */
	INBOX_HOT_BYTES = 32 << 10,
	CLAIM_SPAN = 2048,
};

_Static_assert(sizeof(struct record) + GRH_LEN + MAX_PAYLOAD <= MAX_ENTRY, "an entry must fit");

static __always_inline struct inbox *inbox_of(const struct packet *p)
{
	return inner_element(&xr_inboxes, p->to.slot, 0);
}

/* Learns how far the library has got. If that is all the way, the ring starts over. */
static __always_inline void catch_up(struct inbox *inbox)
{
	__u64 released = READ_ONCE(inbox->released);

	if (released == inbox->head) {
		released = (released + INBOX_BYTES - 1) & -(__u64)INBOX_BYTES;
		inbox->head = inbox->start = released;
	}
	if (released > inbox->known_released)
		inbox->known_released = released;
}

/* Locks the inbox until close_inbox, unless the frame has it already. */
STEP open_inbox(struct packet *p)
{
	struct inbox *inbox;

	if (p->inbox.open)
		return GO_ON;
	if (!(inbox = inbox_of(p)))
		return DROP(bad_state);
	if (!lock(p, &inbox->lock))
		return DROP(lock_busy);
	if (inbox->head - inbox->known_released >= INBOX_HOT_BYTES)
		catch_up(inbox);
	p->inbox = (struct opened_inbox){.fill = inbox->head - inbox->known_released, .open = true};
	return GO_ON;
}

/* Makes sure of room for one entry. */
static __always_inline int reserve_entry(struct packet *p, __u64 share)
{
	return open_inbox(p) ?: p->inbox.fill > share ? DROP(inbox_full) : GO_ON;
}

/* Which sleepers the record should wake. */
static __always_inline __u32 wake_reasons(const struct packet *p)
{
	const struct record *r = &p->record;

	if (r->fault || r->notices || r->flags & FLAG_CONGESTED || p->inbox.fill > INBOX_BACKLOG)
		return WAKE_ON_ANY | WAKE_ON_WORK;
	/* A wake-up costs more than several packets, so it waits for one that ends something. */
	if (!p->h.op.last && !r->reply)
		return 0;
	return (r->flags & FLAG_QUEUED && r->action != ACTION_RECEIVE) ||
			       (r->flags & (FLAG_DEFERRED | FLAG_COMPLETES)) == FLAG_DEFERRED
		       ? WAKE_ON_ANY | WAKE_ON_WORK
		       : WAKE_ON_ANY;
}

/* Writes the room for an IP header with which a UD receive starts (RoCEv2 A17.4.5.2). */
STAGE put_grh(const struct packet *p, struct grh *grh)
{
	NOT_NULL(p);
	NOT_NULL(grh);

	if (p->envelope.ipv6) {
		*grh = *(const struct grh *)p->datagram;
		return 0;
	}
	*grh = (struct grh){};
	__builtin_memcpy(&grh->words[(GRH_LEN - IPV4_LEN) / 4], (const __u32 *)p->datagram,
			 IPV4_LEN);
	return 0;
}

/*
 * Stores leave the CPU in order, so each record would wait for its cache lines to
 * come back from the reader. Asked for together, they come together.
 */
static __always_inline void claim_lines(struct inbox *inbox, __u64 from)
{
	__u8 *span = inbox->ring + (from & (INBOX_BYTES - CLAIM_SPAN));

#pragma unroll
	for (int at = 0; at < CLAIM_SPAN; at += ENTRY_ALIGN)
		WRITE_ONCE(span[at], 0);
}

/* After reserve_entry, adds the record and, if asked, the packet's payload. */
STEP append_entry(struct packet *p, bool with_payload)
{
	struct inbox *inbox = inbox_of(p);
	struct record *r = &p->record;
	__u32 size;
	__u8 *entry;

	if (!inbox)
		return STOP;
	entry = inbox->ring + inbox->head % INBOX_BYTES;
	if (with_payload && p->h.train_at) {
		*(struct in_train *)(entry + sizeof(*r)) =
			(struct in_train){p->h.train_at, p->h.payload_length, p->h.followers};
		r->flags |= FLAG_IN_TRAIN;
		r->payload_length = sizeof(struct in_train);
	} else if (with_payload) {
		__u8 *data = entry + sizeof(*r);

		if (p->h.op.deth) {
			put_grh(p, (struct grh *)data);
			data += GRH_LEN;
			r->payload_length = GRH_LEN;
		}
		r->payload_length += p->h.payload_length;
		copy_payload(data, p);
	}
	r->arrived_at = arrival_time(p);
	*(struct record *)entry = *r;
	size = (sizeof(*r) + r->payload_length + ENTRY_ALIGN - 1) & -ENTRY_ALIGN;
	inbox->head += size;
	if (p->envelope.left && size < CLAIM_SPAN && inbox->head % CLAIM_SPAN < size &&
	    p->inbox.fill < INBOX_BACKLOG)
		claim_lines(inbox, inbox->head + CLAIM_SPAN);
	p->inbox.fill += size;
	p->inbox.wake_reasons |= wake_reasons(p);
	return GO_ON;
}

/*
 * Follows a full barrier. The library sets the wake word and then looks for work, so one
 * of the two sees the other.
 */
static __always_inline void ring_doorbell(struct inbox *inbox, __u32 slot, __u32 reasons)
{
	void *doorbell;

	if (READ_ONCE(inbox->wake) & reasons && __sync_lock_test_and_set(&inbox->wake, 0) &&
	    (doorbell = element(&xr_doorbells, slot)))
		bpf_ringbuf_output(doorbell, &inbox->wake, sizeof(inbox->wake),
				   BPF_RB_FORCE_WAKEUP);
}

/* Shows the library the frame's records. */
STEP close_inbox(struct packet *p)
{
	struct inbox *inbox;

	if (!p->inbox.open)
		return 0;
	p->inbox.open = false;
	if (!(inbox = inbox_of(p)))
		return 0;
	__sync_lock_test_and_set(&inbox->published, inbox->head);
	WRITE_ONCE(inbox->lock, 0);
	if (p->inbox.wake_reasons)
		ring_doorbell(inbox, p->to.slot, p->inbox.wake_reasons);
	return 0;
}

/* Gives the library a response or a CNP. The requester judges its PSN and length. */
STEP pass_response(struct packet *p)
{
	struct record *r = &p->record;

	if (p->h.payload_length > (p->h.op.has_payload ? MAX_PAYLOAD : 0))
		return DROP(bad_length);
	if (p->h.op.operation == OP_CNP)
		COUNT(cnp_received);
	r->action = ACTION_RESPONSE;
	r->psn = p->h.psn;
	r->syndrome = p->h.op.aeth ? p->h.syndrome : SYNDROME_ACK;
	r->msn = p->h.msn;
	r->operand = p->h.operand;
	return reserve_entry(p, INBOX_RESPONSE_SHARE) ?: append_entry(p, true);
}
