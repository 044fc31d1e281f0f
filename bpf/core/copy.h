/* SPDX-License-Identifier: MIT */
/* Copies. A helper is three calls deep, so a short one is faster a word at a time. */
#pragma once

#include "packet.h"

enum {
	SHORT_COPY = 256
};

/*
 * Copies length bytes, a multiple of 4 and at most limit, and reports whether it
 * could: with check, the side that is a frame, given again as checked, must stay below end.
 */
static __always_inline bool copy_words_within(__u8 *to, const __u8 *from, __u64 length, __u64 limit,
					      const __u8 *checked, const __u8 *end, bool check)
{
	__u64 at = 0;

	for (length = AT_MOST(length, limit); AT_LEAST(length, 8); length -= 8, at += 8) {
		if (check && checked + at + 8 > end)
			return false;
		WRITE_ONCE(*(__u64 *)(to + at), *(const __u64 *)(from + at));
	}
	if (!AT_LEAST(length, 4))
		return true;
	if (check && checked + at + 4 > end)
		return false;
	WRITE_ONCE(*(__u32 *)(to + at), *(const __u32 *)(from + at));
	return true;
}

/* Copies length bytes, a multiple of 4 and at most SHORT_COPY. */
static __always_inline void copy_words(__u8 *to, const __u8 *from, __u64 length)
{
	copy_words_within(to, from, length, SHORT_COPY, NULL, NULL, false);
}

/* Copies the payload, and perhaps its pad, to a map with room for MAX_PAYLOAD bytes. */
static __always_inline void copy_payload(__u8 *to, struct packet *p)
{
	__u64 length = AT_MOST(p->h.payload_length, MAX_PAYLOAD);
	struct bpf_dynptr view;

	if (length <= SHORT_COPY) {
		copy_words(to, payload(p), (length + 3) & ~3);
		return;
	}
	bpf_dynptr_from_mem(to, MAX_PAYLOAD, 0, &view);
	bpf_dynptr_write(&view, 0, payload(p), length, 0);
}
