/* SPDX-License-Identifier: MIT */
/* Reading a socket buffer, which may be a train, as the datagrams that the wire has. */
#pragma once

#include "core/responder.h"

enum {
	/* The kernel's UDP_MAX_SEGMENTS. */
	MAX_TRAIN_PACKETS = 128,
};

/* How far a socket buffer has been read. */
struct segmenter {
	/* Of the next packet's BTH. It is the buffer's length once none is left. */
	__u32 offset;
	/* The length of each packet but the last, or 0 if the buffer is a lone datagram. */
	__u32 stride;
	__u32 index;
	/* GSO counts IPv4 IDs up. GRO also merges datagrams whose IDs are all the same. */
	__u16 first_id, id_step;
	/* How many replies wait in xr_replies, and the QP that p->reply is from. */
	__u32 held, replying_qpn;
	__u16 vlan;
	bool may_reply;
	/* The buffer is on its way to the firewall, or has come from it. */
	bool only_capture, past_hook;
};

/* A train that a guest has made may not say. */
static __always_inline __u32 packets_in(const struct __sk_buff *skb)
{
	return skb->gso_size && skb->gso_segs ? skb->gso_segs : 1;
}

/* Copies a lone datagram into the workspace, or the headers of a train. */
STEP open_skb(struct __sk_buff *skb, struct packet *p)
{
	__u64 length = AT_MOST(skb->len - ETH_LEN, skb->gso_size ? bth_offset(true) : MAX_DATAGRAM);

	length = AT_MOST(length, MAX_DATAGRAM);
	if (!AT_LEAST(length, 1) || bpf_skb_load_bytes(skb, ETH_LEN, p->datagram, length))
		return STOP;
	open_datagram(p, length, false, 0);
	return GO_ON;
}

/* A train whose IPv4 header is unsound is taken for a lone datagram, and fails its checks. */
static __always_inline void start_segmenter(struct __sk_buff *skb, const struct packet *p,
					    struct segmenter *s, __u32 udp_at)
{
	if (!skb->gso_size || (!p->envelope.ipv6 && !ipv4_is_sound(p->datagram)))
		return;
	s->stride = skb->gso_size;
	s->offset = udp_at + UDP_LEN;
	s->first_id = be16(p->datagram + 4);
	s->id_step = 1;
}

/* Gives the datagram in the workspace the headers that it has on the wire. */
static __always_inline void rebuild_headers(struct packet *p, const struct segmenter *s,
					    __u32 length)
{
	bool ipv6 = p->envelope.ipv6;

	if (!ipv6)
		*(__u16 *)(p->datagram + 4) = bpf_htons(s->first_id + s->index * s->id_step);
	set_lengths(p->datagram, length, ipv6);
	/* A train has only the start of a UDP checksum. */
	*(__u16 *)(p->datagram + bth_offset(ipv6) - 2) = 0;
}

/* Puts the train's next packet behind the headers in the workspace. */
STAGE load_segment(struct __sk_buff *skb, struct packet *p, struct segmenter *s)
{
	NOT_NULL(p);
	NOT_NULL(s);

	__u32 headers = bth_offset(p->envelope.ipv6), left = skb->len - s->offset;
	__u32 claimed = left < s->stride ? left : s->stride;
	__u64 length = AT_MOST(claimed, MAX_DATAGRAM - bth_offset(true));

	if (!AT_LEAST(length, 1) ||
	    bpf_skb_load_bytes(skb, s->offset, p->datagram + headers, length))
		return DROP(bad_length);
	s->offset += claimed;
	rebuild_headers(p, s, headers + claimed);
	open_datagram(p, headers + length, false, 0);
	return GO_ON;
}

STAGE icrc_is_wrong(struct packet *p)
{
	NOT_NULL(p);

	return !icrc_matches(p);
}

/* A buffer does not show how its IPv4 IDs ran, so the ICRC, which covers them, must tell. */
STEP check_segment_icrc(struct packet *p, struct segmenter *s)
{
	if (!icrc_is_wrong(p))
		return GO_ON;
	if (!s->index || p->envelope.ipv6)
		return DROP(bad_icrc);
	s->id_step ^= 1;
	rebuild_headers(p, s, p->envelope.length);
	if (!icrc_is_wrong(p))
		return GO_ON;
	s->id_step ^= 1;
	rebuild_headers(p, s, p->envelope.length);
	return DROP(bad_icrc);
}
