/* SPDX-License-Identifier: MIT */
/*
 * The tc hook steers a train for ordinary memory, or for a QP that takes receives, to its
 * context's UDP socket, whole. The process then checks it and copies it once, on its own core.
 * While any train waits there, such a QP's other packets follow it, so that none overtakes.
 */
#pragma once

#include <linux/if_packet.h>

#include "segmenter.h"

enum {
	/* The hook is done with so few packets sooner than the socket would have them. */
	SHORT_TRAIN = 4,
	/* Past any watchdog of the library's, and short of the usual ACK timeout. */
	STEERING_STALL_NS = 30 * 1000 * 1000,
	/* The hash of a steered buffer, by which allowed.h knows to leave it. */
	STEERED_HASH = 0x78726f63,
};

/* Returns the QP of the packet at an offset, or the multicast one. */
static __always_inline __u32 dest_qpn_at(struct __sk_buff *skb, __u32 at)
{
	__u32 word;

	return bpf_skb_load_bytes(skb, at + 4, &word, sizeof(word)) ? MULTICAST_QPN
								    : bpf_ntohl(word) & PSN_MASK;
}

/* GRO joins whatever has one source port, and no context may see another's packets. */
STAGE has_one_context(struct __sk_buff *skb, __u32 at, __u32 slot)
{
	for (int packet = 0; packet < MAX_TRAIN_PACKETS; packet++) {
		at += skb->gso_size;
		if (at >= skb->len)
			return true;
		if (dest_qpn_at(skb, at) >> QP_INDEX_BITS != slot)
			break;
	}
	return false;
}

/* Returns for how long the library has left its socket unread, as a stopped process does. */
static __always_inline __s64 unread_for(struct inbox *inbox)
{
	__u32 collected = READ_ONCE(inbox->collected);
	__u64 at = bpf_ktime_get_ns();

	if (collected == READ_ONCE(inbox->steered) || collected != inbox->known_collected) {
		inbox->known_collected = collected;
		inbox->collected_at = at;
	}
	return at - inbox->collected_at;
}

/* Gives the buffer to the socket of a context. The kernel's path, with its firewall, follows. */
STAGE assign_socket(struct __sk_buff *skb, __u32 slot, __u32 wake_reasons)
{
	const struct context *context = inner_element(&xr_contexts, slot, 0);
	struct inbox *inbox = inner_element(&xr_inboxes, slot, 0);
	const struct owner *owner = element(&xr_owners, slot);
	struct bpf_sock_tuple tuple = {};
	struct bpf_sock *socket;
	long error;

	if (!inbox || !READ_ONCE(inbox->takes_trains) || READ_ONCE(inbox->abandoned) ||
	    !serves(owner, context) || skb->pkt_type != PACKET_HOST)
		return STOP;
	if (unread_for(inbox) > STEERING_STALL_NS) {
		WRITE_ONCE(inbox->abandoned, 1);
		return STOP;
	}
	/* It has the port on every address, of both families. */
	tuple.ipv4.dport = bpf_htons(owner->port);
	socket = bpf_sk_lookup_udp(skb, &tuple, sizeof(tuple.ipv4), BPF_F_CURRENT_NETNS, 0);
	if (!socket)
		return STOP;
	error = bpf_sk_assign(skb, socket, 0);
	bpf_sk_release(socket);
	if (error)
		return STOP;
	bpf_set_hash(skb, STEERED_HASH);
	COUNT(steered);
	add_fully_ordered(&inbox->steered, 1);
	ring_doorbell(inbox, slot, wake_reasons);
	return GO_ON;
}

/*
 * A socket does not show the IPv4 ID, which the ICRC covers. The library can work it out
 * from a packet that is known to be intact, and so check the rest in full.
 */
STEP check_first_packet(struct __sk_buff *skb, struct packet *p, const struct segmenter *s)
{
	struct segmenter first = *s;

	if (s->stride && load_segment(skb, p, &first))
		return STOP;
	return !p->envelope.ipv6 && (claimed_length(p->datagram) != p->envelope.length ||
				     p->envelope.length % 4 || icrc_is_wrong(p));
}

/* Steers the buffer whose headers are in the workspace, or leaves it to the rules. */
STAGE steer(struct __sk_buff *skb, struct packet *p, const struct segmenter *s)
{
	if (!p || !s)
		return STOP;

	__u32 bth = bth_offset(p->envelope.ipv6), collected, slot, operation;
	__u32 qpn =
		s->stride ? dest_qpn_at(skb, s->offset) : be32(p->datagram + bth + 4) & PSN_MASK;
	struct inbox *inbox = inner_element(&xr_inboxes, slot = qpn >> QP_INDEX_BITS, 0);
	const struct qp *qp = inner_element(&xr_qps, slot, qpn % MAX_QPS);
	bool worthwhile = s->stride && skb->len > s->offset + SHORT_TRAIN * s->stride, waiting;

	if (!inbox || !qp)
		return STOP;
	/* Only the responder that keeps the packets behind a hole can execute them. */
	if (READ_ONCE(qp->responder.early_span))
		worthwhile = READ_ONCE(qp->responder.early_in_process);
	/* A lone packet mostly need not wait for the library's cache line. */
	if (!worthwhile && inbox->known_collected == READ_ONCE(inbox->steered))
		return STOP;
	collected = READ_ONCE(inbox->collected);
	waiting = collected != READ_ONCE(inbox->steered);
	if (!waiting && !worthwhile) {
		inbox->known_collected = collected;
		return STOP;
	}
	if (!READ_ONCE(qp->takes_trains) || READ_ONCE(inbox->abandoned) || p->envelope.multicast)
		return STOP;
	if ((s->stride && !has_one_context(skb, s->offset, slot)) || check_first_packet(skb, p, s))
		return STOP;
	operation = opcodes[p->datagram[bth]].operation;
	return assign_socket(skb, slot,
			     operation == OP_SEND || operation >= OP_RESPONSE
				     ? WAKE_ON_ANY
				     : WAKE_ON_ANY | WAKE_ON_WORK);
}
