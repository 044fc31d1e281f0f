/* SPDX-License-Identifier: MIT */
/* Building a frame's one reply, which the hook then sends. */
#pragma once

#include "icrc.h"
#include "memory.h"
#include "parse.h"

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

/* Whether the hook can send the reply. Commit asks before it changes any state. */
static __always_inline bool can_carry_reply(const struct packet *p, const struct qp *qp)
{
	return !p->to.by_former_path && !reply_path(p, qp)->blocked && reply_fits(p) &&
	       link_length(reply_path(p, qp)) + reply_length(p) <= p->envelope.reply_room;
}

static __always_inline void put_network(struct packet *p, __u32 length, bool ipv6)
{
	__builtin_memcpy(p->reply.bytes, p->reply_path.network, IPV4_LEN + UDP_LEN);
	if (ipv6)
		__builtin_memcpy(p->reply.bytes, p->reply_path.network, IPV6_LEN + UDP_LEN);
	set_lengths(p->reply.bytes, length, ipv6);
}

/* Writes what follows the AETH, from offset at to the ICRC of a reply of length bytes. */
STEP put_reply_data(struct packet *p, const struct qp *qp, __u32 at, __u32 length)
{
	const struct record *r = &p->record;
	__u64 *word = (__u64 *)(p->reply.bytes + AT_MOST(at, BLOCK_LEN));

	if (r->reply == REPLY_SELECTIVE) {
		*word = bpf_cpu_to_be64(r->operand);
	} else if (r->reply == REPLY_ATOMIC) {
		*word = bpf_cpu_to_be64(qp->replay_results[r->replay_slot % MAX_READS]);
	} else if (r->reply == REPLY_READ && r->read_length) {
		/* The pad must not show what an earlier reply left there. */
		*(__u32 *)(p->reply.bytes + AT_MOST(length - ICRC_LEN - 4, BLOCK_LEN - 4)) = 0;
		return fetch(p, at, r->read_length) ? GO_ON : STOP;
	}
	return GO_ON;
}

static __always_inline __u32 reply_opcode(__u8 reply, __u32 service)
{
	if (reply == REPLY_SELECTIVE)
		return OPCODE_SELECTIVE_ACK;
	if (reply == REPLY_ATOMIC)
		return service << 5 | OPCODE_ATOMIC_ACKNOWLEDGE;
	return service << 5 |
	       (reply == REPLY_READ ? OPCODE_READ_RESPONSE_ONLY : OPCODE_ACKNOWLEDGE);
}

/* Builds the reply that the record describes, once can_carry_reply has agreed. */
STAGE build_reply(struct packet *p, const struct qp *qp)
{
	NOT_NULL(p);
	NOT_NULL(qp);

	const struct record *r = &p->record;
	__u64 at = AT_MOST(reply_offset(p), BLOCK_LEN - BTH_LEN - AETH_LEN);
	__u32 length = reply_length(p), flags, *words;

	p->replies_bundled = reply_is_bundled(p);
	if (put_reply_data(p, qp, at + BTH_LEN + AETH_LEN, length)) {
		p->reply_length = p->replies_bundled = 0;
		return STOP;
	}
	p->reply_length = length;
	p->reply_yields = r->reply <= REPLY_SELECTIVE && r->syndrome == SYNDROME_ACK;
	p->reply_path = *reply_path(p, qp);
	put_network(p, length, p->envelope.ipv6);
	p->reply.bytes[bth_offset(p->envelope.ipv6) - UDP_LEN + 1] ^= r->lane;

	flags = (-r->read_length & 3) << 4;
	if (!(qp->routing & ROUTING_ALTERNATE) || p->to.path != (qp->routing & ROUTING_CURRENT))
		flags |= BTH_MIGREQ;
	words = (__u32 *)(p->reply.bytes + at);
	words[0] = bpf_htonl(reply_opcode(r->reply, qp->service) << 24 | flags << 16 | qp->pkey);
	words[1] = bpf_htonl(qp->peer_qpn & PSN_MASK);
	words[2] = bpf_htonl(r->psn);
	words[3] = bpf_htonl(r->syndrome << 24 | r->msn);
	if (p->replies_bundled) {
		__u32 *outer = (__u32 *)(p->reply.bytes + bth_offset(p->envelope.ipv6));

		outer[0] = bpf_htonl((__u32)OPCODE_RESPONSE_BUNDLE << 24 |
				     (flags & BTH_MIGREQ) << 16 | qp->pkey);
		outer[1] = words[1];
		outer[2] = bpf_htonl(BUNDLE_VERSION);
		words[1] = bpf_htonl(length - ICRC_LEN - at);
	}
	return GO_ON;
}

/* Finishes p->reply, and returns its length. It goes behind the link header in p->reply_path. */
static __always_inline __u64 seal_reply(struct packet *p)
{
	__u64 length = AT_MOST(p->reply_length, BLOCK_LEN);

	append_icrc(&p->reply, length - ICRC_LEN, p->envelope.ipv6);
	return length;
}

static __always_inline void count_reply(const struct packet *p, struct counters *counters)
{
	counters->answered_in_xdp++;
	counters->tx_packets++;
	counters->tx_bytes += link_length(&p->reply_path) + p->reply_length;
}
