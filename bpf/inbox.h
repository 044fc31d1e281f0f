/* SPDX-License-Identifier: MIT */
/* The ring buffer from XDP to the library. */
#pragma once

#include "packet.h"

enum {
	/* The rest is kept for responses, which is more than a context ever awaits. */
	INBOX_REQUEST_SHARE = INBOX_BYTES / 4 * 3,
	/* Past this the library has fallen behind: wake it, and let it pace the ACKs. */
	INBOX_BACKLOG = INBOX_BYTES / 4,
};

static __always_inline __u64 inbox_fill(void *inbox)
{
	return bpf_ringbuf_query(inbox, BPF_RB_AVAIL_DATA);
}

/* Fills a reserved entry with the record, a UD packet's IP header, and the payload. */
static __always_inline void fill_entry(struct bpf_dynptr *entry, struct packet *p, __u32 grh_length,
				       __u32 length)
{
	__u32 at = sizeof(p->record);

	bpf_dynptr_write(entry, 0, &p->record, sizeof(p->record), 0);
	if (grh_length && p->envelope.ipv6) {
		bpf_dynptr_write(entry, at, p->datagram, IPV6_LEN, 0);
	} else if (grh_length) {
		/* The division in icrc.h keeps zeros before its quotient. */
		bpf_dynptr_write(entry, at, p->quotient, GRH_LEN - IPV4_LEN, 0);
		bpf_dynptr_write(entry, at + GRH_LEN - IPV4_LEN, p->datagram, IPV4_LEN, 0);
	}
	if (length)
		bpf_dynptr_write(entry, at + grh_length, payload(p), AT_MOST(length, MAX_PAYLOAD),
				 0);
}

/*
 * Decides, between reserving and submitting, whether to wake the library. It
 * sets the wake word and then looks for reserved entries, so with a full barrier
 * on each side one of the two sees the other.
 */
STEP wake_flags(struct packet *p, bool backlog)
{
	struct context *context = inner_element(&xr_contexts, p->to.slot, 0);
	const struct record *r = &p->record;
	__u32 reasons = WAKE_ON_ANY;
	bool urgent;

	if (!context)
		return BPF_RB_NO_WAKEUP;
	urgent = backlog || r->fault || r->notices || r->flags & FLAG_CONGESTED;
	/* A wake-up costs more than several packets, so it waits for one that ends something. */
	if (!urgent && !p->h.op.last && !r->reply)
		return BPF_RB_NO_WAKEUP;
	if (urgent || (r->flags & FLAG_QUEUED && r->action != ACTION_RECEIVE))
		reasons |= WAKE_ON_WORK;
	full_barrier(&p->fence);
	if (READ_ONCE(context->wake) & reasons && __sync_lock_test_and_set(&context->wake, 0))
		return BPF_RB_FORCE_WAKEUP;
	return BPF_RB_NO_WAKEUP;
}

/* Gives the library a response or a CNP. The requester judges its PSN and length. */
STAGE pass_response(struct packet *p NONNULL)
{
	void *inbox = element(&xr_inboxes, p->to.slot);
	struct record *r = &p->record;
	__u32 length = p->h.payload_length;
	struct bpf_dynptr entry;

	if (!inbox)
		return DROP(bad_state);
	if (length > (p->h.op.has_payload ? MAX_PAYLOAD : 0))
		return DROP(bad_length);
	if (p->h.op.operation == OP_CNP)
		COUNT(cnp_received);
	r->action = ACTION_RESPONSE;
	r->psn = p->h.psn;
	r->syndrome = p->h.op.aeth ? p->h.syndrome : SYNDROME_ACK;
	r->msn = p->h.msn;
	r->operand = p->h.operand;
	if (bpf_ringbuf_reserve_dynptr(inbox, sizeof(*r) + length, 0, &entry)) {
		bpf_ringbuf_discard_dynptr(&entry, BPF_RB_NO_WAKEUP);
		return DROP(inbox_full);
	}
	fill_entry(&entry, p, 0, length);
	bpf_ringbuf_submit_dynptr(&entry, wake_flags(p, false));
	return GO_ON;
}
