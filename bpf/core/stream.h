/* SPDX-License-Identifier: MIT */
/*
 * Counts the bytes that arrive in bursts, and wakes the agent after every so many. The
 * agent then decides whether the interface's NAPI should run in a thread of its own.
 */
#pragma once

#include "packet.h"

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, SMALLEST_RING);
} xr_streams SEC(".maps");

enum {
	SMALL_PAYLOAD = 1024,
	BYTES_PER_TICK = 256 << 10
};

/*
 * Follows a frame from the network. Only a reliable sender has a window, which is
 * what keeps it from overrunning a receiver that runs in a thread of its own. What
 * keeps the library busy does not count: that runs the receive path itself.
 */
static __always_inline void note_stream(struct packet *p, struct counters *counters)
{
	__u64 before = counters->streamed_bytes;
	__u32 service = p->h.opcode >> 5, operation = p->h.op.operation;
	/* In a ping-pong the receiver sends between any two packets. */
	bool in_burst = p->envelope.bundled || !p->h.op.last ||
			(!p->h.ack_wanted && p->receiver_had_sent == p->receiver_has_sent);

	p->receiver_had_sent = p->receiver_has_sent;
	if (!in_burst || p->plan.needs_library || (service != SERVICE_RC && service != SERVICE_XRC))
		return;
	if (operation != OP_WRITE && (operation != OP_SEND || p->h.payload_length < SMALL_PAYLOAD))
		return;
	counters->streamed_bytes += p->envelope.length;
	if (before / BYTES_PER_TICK != counters->streamed_bytes / BYTES_PER_TICK)
		bpf_ringbuf_output(&xr_streams, &before, sizeof(before), 0);
}
