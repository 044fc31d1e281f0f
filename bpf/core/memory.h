/* SPDX-License-Identifier: MIT */
/* Keys, and the device memory behind them. */
#pragma once

#include "copy.h"

static __always_inline struct key *key_record(const struct packet *p, __u32 key)
{
	return inner_element(&xr_keys, p->to.slot, key >> 8 & (MAX_KEYS - 1));
}

/*
 * Checks that a key grants rights to length bytes at address, and notes where
 * they are (IBA 9.7.4.1.5). Returns the fault, if any.
 */
STEP check_key(struct packet *p, __u32 key, __u64 address, __u32 length, __u32 rights)
{
	const struct key *k = key_record(p, key);
	__u64 offset;
	__u32 access;

	p->record.key = key;
	if (!k)
		return FAULT_UNKNOWN_KEY;
	access = READ_ONCE(k->access);
	LOAD_AFTER(access, k);
	if (!(access & ACCESS_LIVE) || k->key != key || k->pd != p->plan.pd ||
	    (access & ACCESS_ONE_QP && k->qp != p->record.qp))
		return FAULT_UNKNOWN_KEY;
	if ((access & rights) != rights)
		return FAULT_RIGHTS;
	offset = address - k->iova;
	if (address < k->iova || offset > k->length || length > k->length - offset)
		return FAULT_RANGE;

	p->record.key_generation = k->generation;
	p->plan.target = k->base + offset;
	p->plan.needs_library = !(access & ACCESS_DEVICE_MEMORY);
	p->plan.may_ack_early = p->h.op.operation == OP_SEND && !(access & ACCESS_ON_DEMAND);
	return FAULT_NONE;
}

/* Whether the peer of this QP may invalidate the key (IBA 10.6.7.2.4). */
STAGE may_invalidate(struct packet *p, __u32 key)
{
	NOT_NULL(p);

	const struct key *k = key_record(p, key);
	__u32 access;

	if (!k)
		return false;
	access = READ_ONCE(k->access);
	LOAD_AFTER(access, k);
	return access & ACCESS_LIVE && access & ACCESS_ONE_QP && k->key == key &&
	       k->qp == p->record.qp;
}

static __always_inline struct page_bytes *page_at(__u32 slot, __u64 address)
{
	__u32 segment = (address >> 32) % MAX_SEGMENTS;

	return inner_element(&xr_memory, slot * MAX_SEGMENTS + segment,
			     (__u32)address / PAGE_BYTES);
}

/*
 * Copies up to length bytes, as far as the end of a page, and returns how many.
 * A dynptr bounds the copy at run time, which no verifier could do beforehand.
 */
static __always_inline __u32 copy_in_page(__u32 slot, __u64 address, void *buffer, __u32 length,
					  __u32 limit, bool write)
{
	struct page_bytes *page = page_at(slot, address);
	__u32 offset = address % PAGE_BYTES;
	struct bpf_dynptr view;
	__u64 n;

	if (!page)
		return 0;
	n = AT_MOST(length < PAGE_BYTES - offset ? length : PAGE_BYTES - offset, limit);
	bpf_dynptr_from_mem(page, PAGE_BYTES, 0, &view);
	if (write ? bpf_dynptr_write(&view, offset, buffer, n, 0)
		  : bpf_dynptr_read(buffer, n, &view, offset, 0))
		return 0;
	return n;
}

/* Copies length bytes of the payload, starting at from, to the same offset in the target. */
STAGE place_part(struct packet *p, __u32 from, __u32 length)
{
	NOT_NULL(p);

	__u8 *source = p->datagram + AT_MOST(p->h.payload_at + from, LAST_OFFSET);

	return copy_in_page(p->to.slot, p->plan.target + from, source, length, MAX_PAYLOAD, true);
}

static __always_inline __u64 *target_word(const struct packet *p, __u64 offset)
{
	__u64 address = p->plan.target + offset;
	struct page_bytes *page = page_at(p->to.slot, address);

	return page ? (__u64 *)(page->bytes + (address & (PAGE_BYTES - 8))) : NULL;
}

/* Returns the target, if a short copy of length bytes there stays within one page. */
static __always_inline __u8 *short_target(const struct packet *p, __u32 length)
{
	__u64 offset = p->plan.target % PAGE_BYTES;
	struct page_bytes *page;

	barrier_var(offset);
	if (length > SHORT_COPY || offset > PAGE_BYTES - SHORT_COPY ||
	    !(page = page_at(p->to.slot, p->plan.target)))
		return NULL;
	return page->bytes + offset;
}

/* The last store holds the last byte, and no earlier one does. */
STEP place_short(struct packet *p)
{
	__u64 length = AT_MOST(p->h.payload_length, SHORT_COPY);
	__u8 *to = short_target(p, p->h.payload_length);
	const __u8 *from = payload(p);

	if (!to)
		return STOP;
	if (length < 8) {
		for (__u64 at = 0; AT_LEAST(length, 1); length--, at++) {
			order_stores(&p->fence);
			WRITE_ONCE(to[at], from[at]);
		}
		return GO_ON;
	}
	length -= 8;
	barrier_var(length);
	for (__u64 at = 0, left = length; AT_LEAST(left, 1); left -= 8, at += 8)
		WRITE_ONCE(*(__u64 *)(to + at), *(const __u64 *)(from + at));
	order_stores(&p->fence);
	WRITE_ONCE(*(__u64 *)(to + length), *(const __u64 *)(from + length));
	return GO_ON;
}

/*
 * Programs spin on the end of a message, so that becomes visible last, and in
 * one store if it is an aligned word.
 */
STAGE place_payload(struct packet *p)
{
	NOT_NULL(p);

	__u32 length = p->h.payload_length, body = length, done = 0;
	__u64 *word;

	if (p->h.op.last)
		body -= length >= 8 && (p->plan.target + length) % 8 == 0 ? 8 : 1;
	if (body)
		done = place_part(p, 0, body);
	if (done < body)
		done += place_part(p, done, body - done);
	if (done < body)
		return STOP;
	if (body == length)
		return GO_ON;

	order_stores(&p->fence);
	if (length - body == 1)
		return place_part(p, body, 1) ? GO_ON : STOP;
	word = target_word(p, body);
	if (!word)
		return STOP;
	WRITE_ONCE(*word, *(__u64 *)(p->datagram + AT_MOST(p->h.payload_at + body, LAST_OFFSET)));
	return GO_ON;
}

/* Copies length bytes of the target, starting at from, into the reply at offset at. */
STAGE fetch_part(struct packet *p, __u32 at, __u32 from, __u32 length)
{
	NOT_NULL(p);

	/* A second part may reach past the reply, but only in the verifier's eyes. */
	__u8 *dest = p->reply.bytes + AT_MOST(at + from, BLOCK_LEN);

	return copy_in_page(p->to.slot, p->plan.target + from, dest, length, MAX_INSTANT_READ,
			    false);
}

static __always_inline bool fetch(struct packet *p, __u32 at, __u32 length)
{
	const __u8 *from = short_target(p, length);
	__u32 done;

	if (from && length % 4 == 0) {
		copy_words(p->reply.bytes + AT_MOST(at, BLOCK_LEN), from, length);
		return true;
	}
	done = fetch_part(p, at, 0, length);
	return done == length || done + fetch_part(p, at, done, length - done) == length;
}

STAGE run_atomic(struct packet *p, struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	__u64 *word = target_word(p, 0), original;

	if (!word)
		return STOP;
	if (p->h.op.operation == OP_FETCH_ADD)
		original = __sync_fetch_and_add(word, p->h.operand);
	else
		original = __sync_val_compare_and_swap(word, p->h.compare, p->h.operand);
	qp->replay_results[p->record.replay_slot % MAX_READS] = original;
	return GO_ON;
}
