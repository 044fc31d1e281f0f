/* SPDX-License-Identifier: MIT */
/* Tells the agent that a stream is coming in, so that it need not poll to find out. */
#pragma once

#include "packet.h"

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} xr_streams SEC(".maps");

enum {
	SMALL_PAYLOAD = 1024,
	BYTES_PER_TICK = 256 << 10
};

/*
 * Follows a frame from the network. Only a reliable sender has a window, which is
 * what keeps it from overrunning a receiver that runs in a thread of its own.
 */
static __always_inline void note_stream(struct packet *p, struct counters *counters)
{
	__u64 before = counters->streamed_bytes;
	__u32 service = p->h.opcode >> 5;
	/* In a ping-pong the receiver sends between any two packets. */
	bool in_burst = p->envelope.bundled || !p->h.op.last ||
			(!p->h.ack_wanted && p->h.op.operation != OP_RESPONSE &&
			 p->receiver_had_sent == p->receiver_has_sent);

	p->receiver_had_sent = p->receiver_has_sent;
	if (!p->h.op.has_payload || !in_burst || (service != SERVICE_RC && service != SERVICE_XRC))
		return;
	/* Small records keep the receiving process busy, and it needs the other core more. */
	if (p->h.payload_length < SMALL_PAYLOAD &&
	    (p->h.op.operation != OP_WRITE || p->plan.needs_library))
		return;
	counters->streamed_bytes += p->envelope.length;
	if (before / BYTES_PER_TICK != counters->streamed_bytes / BYTES_PER_TICK)
		bpf_ringbuf_output(&xr_streams, &before, sizeof(before), 0);
}
