/* SPDX-License-Identifier: MIT */
/* Copies of frames for xroce capture, since tcpdump sees none of them. */
#pragma once

#include "packet.h"

/* A real ring may have any size. */
struct capture_ring {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, SMALLEST_RING);
};

/* The ring exists only while someone captures. */
struct {
	__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);
	__type(key, __u32);
	__uint(max_entries, 1);
	__array(values, struct capture_ring);
} xr_capture SEC(".maps");

/* Outside check_icrc the quotient is spare, but for the zeros that lead it. */
static __always_inline struct captured *capture_entry(struct packet *p)
{
	return (struct captured *)(p->quotient + FOLD_HISTORY);
}

/* Records the frame of at most MAX_DATAGRAM bytes that the hook has put behind the entry. */
STEP submit_capture(struct packet *p, __u64 length, bool outgoing)
{
	struct captured *entry = capture_entry(p);
	void *ring = element(&xr_capture, 0);

	if (!ring)
		return STOP;
	*entry = (struct captured){bpf_ktime_get_ns(), length, outgoing};
	if (bpf_ringbuf_output(ring, entry, sizeof(*entry) + length, 0))
		COUNT(capture_missed);
	return GO_ON;
}
