/* SPDX-License-Identifier: MIT */
/* Tells the agent that a stream is coming in, so that it need not poll to find out. */
#pragma once

#include "packet.h"

struct {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, 4096);
} xr_streams SEC(".maps");

enum {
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

	if (p->h.op.operation != OP_WRITE || p->h.ack_wanted || p->plan.needs_library ||
	    service == SERVICE_UC)
		return;
	counters->streamed_bytes += p->envelope.length;
	if (before / BYTES_PER_TICK != counters->streamed_bytes / BYTES_PER_TICK)
		bpf_ringbuf_output(&xr_streams, &before, sizeof(before), 0);
}
