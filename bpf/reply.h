/* SPDX-License-Identifier: MIT */
/* Turning the frame that came in into its answer. */
#pragma once

#include "icrc.h"
#include "memory.h"
#include "parse.h"

enum {
	OPCODE_READ_RESPONSE_ONLY = 0x10,
	OPCODE_ACKNOWLEDGE = 0x11,
	OPCODE_ATOMIC_ACKNOWLEDGE = 0x12,
	OPCODE_SELECTIVE_ACK = 0xc0,
	OPCODE_RESPONSE_BUNDLE = 0xc2,
	/* XDP's headroom, less what the kernel keeps there. */
	USABLE_HEADROOM = 216,
};

static __always_inline const struct path *reply_path(const struct packet *p, const struct qp *qp)
{
	return p->to.path ? &qp->paths[1] : &qp->paths[0];
}

/* What follows the reply's AETH, before any pad. */
static __always_inline __u32 reply_data_length(const struct record *r)
{
	return r->reply == REPLY_ATOMIC || r->reply == REPLY_SELECTIVE ? sizeof(__u64)
								       : r->read_length;
}

/* Whether the reply goes in a bundle: one has been started, or more requests follow a fetch. */
static __always_inline bool reply_is_bundled(const struct packet *p)
{
	__u8 reply = p->record.reply;

	return reply != REPLY_SELECTIVE &&
	       (p->replies_bundled || (p->envelope.left && reply != REPLY_ACK));
}

/* Where the reply's BTH goes. */
static __always_inline __u32 reply_offset(const struct packet *p)
{
	if (p->replies_bundled)
		return p->reply_length - ICRC_LEN;
	return bth_offset(p->envelope.ipv6) + (reply_is_bundled(p) ? BTH_LEN : 0);
}

/* From the IP header through the ICRC. */
static __always_inline __u32 reply_length(const struct packet *p)
{
	return reply_offset(p) + BTH_LEN + AETH_LEN + ((reply_data_length(&p->record) + 3) & ~3) +
	       ICRC_LEN;
}

/* Whether the reply can join or replace what the frame is to carry so far. */
static __always_inline bool reply_fits(const struct packet *p)
{
	if (p->replies_bundled)
		return reply_is_bundled(p) && reply_length(p) <= BLOCK_LEN;
	return !p->reply_length || p->reply_yields;
}

static __always_inline __u32 link_length(const struct path *path)
{
	return path->tagged ? ETH_LEN + VLAN_LEN : ETH_LEN;
}

/*
 * Grows the frame to hold the reply. This can fail, so it comes before any
 * change of state. A small frame has little tail room, so the head grows too.
 */
STEP make_room(struct xdp_md *ctx, struct packet *p, const struct qp *qp)
{
	int growth, head;

	if (!p->envelope.may_reply || p->to.by_former_path || !reply_fits(p))
		return STOP;
	p->reply_path = *reply_path(p, qp);
	growth = link_length(&p->reply_path) + reply_length(p) - p->envelope.frame_length;
	if (growth <= 0)
		return GO_ON;
	p->envelope.resized = true;
	if (bpf_xdp_adjust_tail(ctx, growth)) {
		head = growth < USABLE_HEADROOM ? growth : USABLE_HEADROOM;
		if (bpf_xdp_adjust_head(ctx, -head))
			return STOP;
		p->envelope.frame_length += head;
		growth -= head;
		if (growth && bpf_xdp_adjust_tail(ctx, growth))
			return STOP;
	}
	p->envelope.frame_length += growth;
	return GO_ON;
}

static __always_inline void put_network(struct packet *p, __u32 length, bool ipv6)
{
	__builtin_memcpy(p->reply.bytes, p->reply_path.network, IPV4_LEN + UDP_LEN);
	if (ipv6)
		__builtin_memcpy(p->reply.bytes, p->reply_path.network, IPV6_LEN + UDP_LEN);
	set_lengths(p->reply.bytes, length, ipv6);
}

/* Builds the reply that the record describes. make_room has succeeded. */
STAGE build_reply(struct packet *p NONNULL, const struct qp *qp NONNULL)
{
	const struct record *r = &p->record;
	bool ipv6 = p->envelope.ipv6, bundled = reply_is_bundled(p);
	__u64 at = AT_MOST(reply_offset(p), BLOCK_LEN - BTH_LEN - AETH_LEN);
	__u32 length = reply_length(p), data_at = at + BTH_LEN + AETH_LEN;
	__u32 *words = (__u32 *)(p->reply.bytes + at);
	__u32 *outer = (__u32 *)(p->reply.bytes + bth_offset(ipv6));
	__u32 service = qp->service << 5, opcode = service | OPCODE_ACKNOWLEDGE,
	      flags = (-r->read_length & 3) << 4;

	p->reply_length = p->replies_bundled = 0;
	if (r->reply == REPLY_SELECTIVE) {
		opcode = OPCODE_SELECTIVE_ACK;
		*(__u64 *)&words[4] = bpf_cpu_to_be64(r->operand);
	} else if (r->reply == REPLY_ATOMIC) {
		opcode = service | OPCODE_ATOMIC_ACKNOWLEDGE;
		*(__u64 *)&words[4] =
			bpf_cpu_to_be64(qp->replay_results[r->replay_slot % MAX_READS]);
	} else if (r->reply == REPLY_READ) {
		opcode = service | OPCODE_READ_RESPONSE_ONLY;
		/* The pad must not show what an earlier reply left there. */
		*(__u32 *)(p->reply.bytes + AT_MOST(length - ICRC_LEN - 4, BLOCK_LEN - 4)) = 0;
		if (r->read_length && !fetch(p, data_at, r->read_length))
			return STOP;
	}
	if (!(qp->routing & ROUTING_ALTERNATE) || p->to.path != (qp->routing & ROUTING_CURRENT))
		flags |= BTH_MIGREQ;
	put_network(p, length, ipv6);
	words[0] = bpf_htonl(opcode << 24 | flags << 16 | qp->pkey);
	words[1] = bpf_htonl(qp->peer_qpn & PSN_MASK);
	words[2] = bpf_htonl(r->psn);
	words[3] = bpf_htonl(r->syndrome << 24 | r->msn);
	if (bundled) {
		outer[0] = bpf_htonl((__u32)OPCODE_RESPONSE_BUNDLE << 24 |
				     (flags & BTH_MIGREQ) << 16 | qp->pkey);
		outer[1] = words[1];
		outer[2] = bpf_htonl(BUNDLE_VERSION);
		words[1] = bpf_htonl(length - ICRC_LEN - at);
	}
	p->reply_length = length;
	p->replies_bundled = bundled;
	p->reply_yields = r->reply <= REPLY_SELECTIVE && r->syndrome == SYNDROME_ACK;
	return GO_ON;
}

/* Writes a reply whose frame is in one piece. */
static __always_inline bool store_short(struct xdp_md *ctx, struct packet *p, __u64 link,
					__u64 length)
{
	__u8 *frame = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;

	if (frame + ETH_LEN + VLAN_LEN > end)
		return false;
	/* Without a tag, the datagram overwrites the last four bytes. */
	__builtin_memcpy((__u16 *)frame, (const __u16 *)p->reply_path.link, ETH_LEN + VLAN_LEN);
	frame += link;
	return copy_words_within(frame, p->reply.bytes, length, BLOCK_LEN, frame, end, true);
}

/* Zeroes the frame from offset at to its end. */
STAGE clear_padding(struct xdp_md *ctx, struct packet *p NONNULL, __u32 at)
{
	do {
		__u64 length = AT_MOST(bpf_xdp_get_buff_len(ctx) - at, sizeof(p->zeros));

		if (!length)
			return GO_ON;
		if (bpf_xdp_store_bytes(ctx, at, p->zeros, length))
			return STOP;
		at += length;
	} while (may_loop());
	return STOP;
}

/*
 * Cuts the frame down towards length bytes. Fragments are never cut: many kernels
 * and drivers then free a page wrongly, or go on to send the old length. They stay
 * as Ethernet padding, and only the first buffer shrinks, from its front.
 */
STEP trim_frame(struct xdp_md *ctx, struct packet *p, int length)
{
	int linear = (long)ctx->data_end - (long)ctx->data;

	if (bpf_xdp_get_buff_len(ctx) == linear)
		return linear != length && bpf_xdp_adjust_tail(ctx, length - linear);
	if (linear > length && bpf_xdp_adjust_head(ctx, linear - length))
		return STOP;
	return clear_padding(ctx, p, length);
}

/* Writes the reply over the frame, and returns the frame's verdict. */
STEP send_reply(struct xdp_md *ctx, struct packet *p)
{
	__u64 link = link_length(&p->reply_path), length = AT_MOST(p->reply_length, BLOCK_LEN);
	struct counters *counters = element(&xr_counters, 0);

	if (!length || !counters || trim_frame(ctx, p, link + length))
		return XDP_DROP;
	append_icrc(&p->reply, length - ICRC_LEN, p->envelope.ipv6);
	if (!store_short(ctx, p, link, length) &&
	    (bpf_xdp_store_bytes(ctx, 0, p->reply_path.link, link) ||
	     bpf_xdp_store_bytes(ctx, link, p->reply.bytes, length)))
		return XDP_DROP;
	counters->answered_in_xdp++;
	counters->tx_packets++;
	counters->tx_bytes += link + length;
	return XDP_TX;
}
