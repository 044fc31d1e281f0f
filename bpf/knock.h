/* SPDX-License-Identifier: MIT */
/* Shows a library's socket which queue to busy-poll. See internal/link/busypoll. */
#pragma once

#include "parse.h"

enum {
	FIRST_UNPRIVILEGED_PORT = 1024
};

/* Takes the QP's request for a knock, if this frame from its peer can serve. */
static __always_inline void note_knock(struct packet *p, struct qp *qp)
{
	const struct envelope *e = &p->envelope;

	if (READ_ONCE(qp->knock_port) && !p->reply_length && !e->resized && !e->local &&
	    qp->service != SERVICE_UD)
		p->envelope.knock_port = __sync_lock_test_and_set(&qp->knock_port, 0);
}

/* Makes the frame an empty datagram to that port, and returns its verdict. */
STAGE knock(struct xdp_md *ctx, struct packet *p NONNULL, __u32 offset)
{
	bool ipv6 = p->envelope.ipv6;
	__u8 *ip = p->datagram;
	__u16 *udp = (__u16 *)(ip + (ipv6 ? IPV6_LEN : IPV4_LEN));

	/* The application chose it. */
	if (p->envelope.knock_port < FIRST_UNPRIVILEGED_PORT)
		return XDP_DROP;
	set_lengths(ip, bth_offset(ipv6), ipv6);
	udp[0] = bpf_htons(ROCE_PORT);
	udp[1] = bpf_htons(p->envelope.knock_port);
	udp[3] = 0;
	COUNT(knocks);
	return bpf_xdp_store_bytes(ctx, offset, ip, bth_offset(ipv6)) ? XDP_DROP : XDP_PASS;
}
