/* SPDX-License-Identifier: MIT */
/*
 * The hook for packets that are already in a process's memory. It runs only as its
 * translation to Go, so it may use any address, and is never given to the kernel.
 *
 * It copies a packet's headers out before it looks at them, since a peer may share that
 * memory. The payload stays where it is, for the library to copy once. Nor does it carry
 * replies: the library sends them all, in order with its other packets.
 */
#pragma once

#include "core/responder.h"

/* Packets of one sender, laid end to end from their BTHs on. The last may be shorter. */
struct train {
	__u64 address;
	__u64 arrived_at;
	/* IP and UDP, with the lengths and the checksum 0. */
	__u8 network[IPV6_LEN + UDP_LEN];
	__u32 length;
	__u32 stride;
	/* What follows each packet's pad. The caller has checked any ICRC. */
	__u32 trailer;
	/* As in struct envelope. */
	__u32 local;
	__u32 caller;
	__u32 unused;
};

enum {
	/* No opcode has more headers than an XRC atomic. */
	MAX_TRANSPORT_HEADERS = 44,
};

/* The packet at an offset has been copied as far as from. Copies it as far as to. */
static __always_inline void load_packet(struct packet *p, const struct train *t, __u32 at,
					__u32 from, __u32 to)
{
	if (to > from)
		bpf_probe_read_kernel(p->datagram + bth_offset(p->envelope.ipv6) + from, to - from,
				      (const __u8 *)t->address + at + from);
}

/* Counts the packets after a Middle that differ from it only in having the next PSN. */
static __always_inline __u32 count_followers(const struct packet *p, const struct train *t,
					     __u32 at)
{
	const __u8 *own = p->datagram + p->h.packet_at;
	__u32 count = 0;

	if (p->h.op.first || p->h.op.last || p->h.ack_wanted)
		return 0;
	for (at += t->stride; at + t->stride <= t->length; at += t->stride, count++) {
		const __u8 *bth = (const __u8 *)t->address + at;

		if (be64(bth) != be64(own) || be32(bth + 8) != psn_add(p->h.psn, count + 1) ||
		    (p->h.op.xrceth && be32(bth + BTH_LEN) != be32(own + BTH_LEN)))
			break;
	}
	return count;
}

/* Leaves the payload in the train, and reports whether the rules can do without it. */
static __always_inline bool leave_payload(struct packet *p, const struct train *t, __u32 at)
{
	struct headers *h = &p->h;
	const struct qp *qp;

	if (h->op.operation == OP_SEND || h->op.operation == OP_WRITE) {
		qp = inner_element(&xr_qps, h->dest_qpn >> QP_INDEX_BITS, h->dest_qpn % MAX_QPS);
		/* A datagram goes behind its GRH, and a packet out of turn may have to be kept. */
		if (!qp || h->op.deth || h->psn != qp->responder.expected_psn ||
		    qp->responder.early_span)
			return false;
	} else if (h->op.operation != OP_RESPONSE) {
		return false;
	}
	h->train_at = at + h->op.payload;
	h->followers = count_followers(p, t, at);
	return true;
}

/* Handles the packet at an offset, and returns how many that follow went with it. */
STEP receive_packet(struct packet *p, const struct train *t, __u32 at, __u32 length)
{
	struct envelope *e = &p->envelope;
	__u32 bth = bth_offset(e->ipv6), loaded = AT_MOST(length, MAX_TRANSPORT_HEADERS), followers;

	if (length < BTH_LEN || length % 4 || length > MAX_DATAGRAM - bth - ICRC_LEN) {
		COUNT(drop_bad_length);
		return 0;
	}
	load_packet(p, t, at, 0, loaded);
	if (parse_transport(p, bth, length))
		return 0;
	if (p->h.payload_length && !leave_payload(p, t, at))
		load_packet(p, t, at, loaded, length);
	if (p->h.op.deth)
		set_lengths(p->datagram, bth + length + ICRC_LEN, e->ipv6);
	followers = p->h.followers;
	e->bundled = e->left = 0;
	if (e->multicast)
		deliver_to_group(p);
	else
		deliver(p, p->h.dest_qpn);
	return followers;
}

SEC("syscall")
int xroce_process(const struct train *t)
{
	const struct device *device = element(&xr_device, 0);
	struct counters *counters = element(&xr_counters, 0);
	struct packet *p = element(&xr_workspace, 0);
	__u32 packets = 0;

	__builtin_memcpy((__u64 *)p->datagram, (const __u64 *)t->network, sizeof(t->network));
	open_datagram(p, t->length, t->local, t->caller);
	if (!addressed_to_us(p, device, 0))
		return 0;
	p->envelope.arrived_at = t->arrived_at;
	p->envelope.in_process = true;
	for (__u32 at = 0; at < t->length; at = packets * t->stride)
		packets += 1 + receive_packet(p, t, at,
					      AT_MOST(t->length - at, t->stride) - t->trailer);

	counters->rx_packets += packets;
	counters->rx_bytes += t->length + packets * (ETH_LEN + bth_offset(p->envelope.ipv6) +
						     ICRC_LEN - t->trailer);
	if (p->envelope.congested)
		counters->ce_marked += packets;
	return 0;
}
