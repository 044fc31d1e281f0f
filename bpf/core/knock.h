/* SPDX-License-Identifier: MIT */
/*
 * The kernel lets a UDP socket busy-poll only the queue by which it last had a packet,
 * and no RoCE packet reaches a socket. So when a library asks, a frame that has been
 * handled and needs no reply goes on as an empty datagram to that library's socket.
 * That datagram is called a knock. See internal/link/busypoll.
 */
#pragma once

#include "parse.h"

enum {
	FIRST_UNPRIVILEGED_PORT = 1024
};

/* Takes the QP's request for a knock, if this frame from its peer can serve. */
static __always_inline void note_knock(struct packet *p, struct qp *qp)
{
	const struct envelope *e = &p->envelope;

	if (READ_ONCE(qp->knock_port) && !p->reply_length && e->may_knock &&
	    qp->service != SERVICE_UD)
		p->envelope.knock_port = __sync_lock_test_and_set(&qp->knock_port, 0);
}

/* Turns the IP and UDP headers in p->datagram into those of the knock. */
STEP build_knock(struct packet *p)
{
	bool ipv6 = p->envelope.ipv6;
	__u8 *ip = p->datagram;
	__u16 *udp = (__u16 *)(ip + (ipv6 ? IPV6_LEN : IPV4_LEN));

	/* The application chose it. */
	if (p->envelope.knock_port < FIRST_UNPRIVILEGED_PORT)
		return STOP;
	set_lengths(ip, bth_offset(ipv6), ipv6);
	udp[0] = bpf_htons(ROCE_PORT);
	udp[1] = bpf_htons(p->envelope.knock_port);
	udp[3] = 0;
	COUNT(knocks);
	return GO_ON;
}
