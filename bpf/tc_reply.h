/* SPDX-License-Identifier: MIT */
/* The tc hook's replies. They leave by the interface's transmit path, in the request's buffer. */
#pragma once

#include <linux/pkt_cls.h>

#include "core/responder.h"

enum {
	/* All the READs and atomics that two QPs may have outstanding. */
	MAX_HELD_REPLIES = 2 * MAX_READS,
};

struct held_reply {
	struct block datagram;
	struct path path;
	__u64 length;
};

/* A train's replies wait here while its buffer is still being read. The workspace's claim covers
 * it. */
struct train_replies {
	struct held_reply held[MAX_HELD_REPLIES];
	/* The kernel has lacked the memory to make a train into a reply. */
	__u64 short_of_memory;
};

MAP(xr_replies, PERCPU_ARRAY, __u32, struct train_replies, 1);

/*
 * The kernel copies a buffer into one piece before it shortens it, which for a train takes
 * a large allocation. Once that has failed it is done first, so that a failure leaves the
 * replies to the library and does not lose them. Reports whether the hook may reply.
 */
static __always_inline bool prepare_train_replies(struct __sk_buff *skb)
{
	struct train_replies *replies = element(&xr_replies, 0);

	if (!replies || (replies->short_of_memory && bpf_skb_pull_data(skb, skb->len)))
		return false;
	replies->short_of_memory = false;
	return true;
}

static __always_inline void note_short_of_memory(void)
{
	struct train_replies *replies = element(&xr_replies, 0);

	if (replies)
		replies->short_of_memory = true;
}

static __always_inline struct held_reply *held_reply(__u32 index)
{
	struct train_replies *replies = element(&xr_replies, 0);

	return replies ? &replies->held[index % MAX_HELD_REPLIES] : NULL;
}

STAGE hold_reply(const struct packet *p, __u32 index)
{
	NOT_NULL(p);

	struct held_reply *held = held_reply(index);

	if (!held)
		return STOP;
	held->datagram = p->reply;
	held->path = p->reply_path;
	held->length = p->reply_length;
	return GO_ON;
}

STAGE restore_reply(struct packet *p, __u32 index)
{
	NOT_NULL(p);

	const struct held_reply *held = held_reply(index);

	if (!held)
		return STOP;
	p->reply = held->datagram;
	p->reply_path = held->path;
	p->reply_length = held->length;
	return GO_ON;
}

/* Captures a frame whose link header, of link bytes, is behind the entry already. */
STEP capture_behind(struct packet *p, __u32 link, __u8 *datagram, __u32 length, bool outgoing)
{
	/* This is p, but Linux 6.1 makes no view of what lies behind a stage's argument. */
	struct packet *workspace = element(&xr_workspace, 0);
	struct bpf_dynptr view;

	if (!workspace)
		return STOP;
	length = AT_MOST(length, MAX_DATAGRAM - link);
	bpf_dynptr_from_mem(capture_entry(workspace) + 1, MAX_DATAGRAM, 0, &view);
	if (bpf_dynptr_write(&view, link, datagram,
			     AT_MOST(length, outgoing ? BLOCK_LEN : MAX_DATAGRAM), 0))
		return STOP;
	return submit_capture(p, AT_MOST(link + length, MAX_DATAGRAM), outgoing);
}

STAGE capture_reply(struct packet *p)
{
	NOT_NULL(p);

	__builtin_memcpy((__u16 *)(capture_entry(p) + 1), (const __u16 *)p->reply_path.link,
			 ETH_LEN + VLAN_LEN);
	return capture_behind(p, link_length(&p->reply_path), p->reply.bytes, p->reply_length,
			      true);
}

/* Writes the path's link header. Its tag goes beside the frame, in place of the request's. */
STEP store_link(struct __sk_buff *skb, const struct path *path)
{
	const __u8 *tag = path->link + 2 * MAC_LEN;

	if (skb->vlan_present && bpf_skb_vlan_pop(skb))
		return STOP;
	/* A reply has the EtherType of its request. */
	if (bpf_skb_store_bytes(skb, 0, path->link, 2 * MAC_LEN, 0))
		return STOP;
	return path->tagged && bpf_skb_vlan_push(skb, bpf_htons(ETHERTYPE_VLAN), be16(tag + 2));
}

STEP store_datagram(struct __sk_buff *skb, const struct packet *p)
{
	__u64 length = AT_MOST(p->reply_length, BLOCK_LEN);

	return !AT_LEAST(length, 1) || bpf_skb_store_bytes(skb, ETH_LEN, p->reply.bytes, length, 0);
}

/*
 * A reply has no UDP checksum. But a request's buffer may still be marked for a device to
 * finish one, as a socket's and GRO's are, and no helper clears or shows that mark. The
 * field must then hold the pseudo-header's sum. In a marked buffer only the first of these
 * two changes acts; in any other they cancel.
 */
STAGE seed_udp_checksum(struct __sk_buff *skb, const struct packet *p)
{
	NOT_NULL(p);

	const __u8 *ip = p->reply.bytes;
	bool ipv6 = p->envelope.ipv6;
	__u32 field = ETH_LEN + bth_offset(ipv6) - 2;
	__u32 rest = bpf_htonl(PROTOCOL_UDP + p->reply_length - (ipv6 ? IPV6_LEN : IPV4_LEN));
	__u32 sum = bpf_csum_diff(NULL, 0, (__be32 *)(ip + (ipv6 ? 8 : 12)), ipv6 ? 32 : 8, rest);

	return bpf_l4_csum_replace(skb, field, 0, sum, BPF_F_PSEUDO_HDR | sizeof(sum)) ||
	       bpf_l4_csum_replace(skb, field, sum, 0, sizeof(sum));
}

/* Makes the buffer p->reply. */
STAGE store_reply(struct __sk_buff *skb, struct packet *p, bool had_checksum)
{
	NOT_NULL(p);

	const struct device *device = element(&xr_device, 0);
	struct counters *counters = element(&xr_counters, 0);
	__u64 length = seal_reply(p);

	if (!device || !counters)
		return STOP;
	if (bpf_skb_change_tail(skb, ETH_LEN + length, 0)) {
		note_short_of_memory();
		return STOP;
	}
	if (store_link(skb, &p->reply_path) || store_datagram(skb, p) ||
	    (had_checksum && seed_udp_checksum(skb, p)))
		return STOP;
	count_reply(p, counters);
	if (device->capturing)
		capture_reply(p);
	return GO_ON;
}

/* Sends the replies that were held and then any in the workspace, and returns the verdict. */
STEP send_replies(struct __sk_buff *skb, struct packet *p, __u32 held)
{
	bool had_checksum = skb->gso_size || be16(p->datagram + bth_offset(p->envelope.ipv6) - 2);

	if (held) {
		if (p->reply_length)
			hold_reply(p, held++);
		for (__u32 i = 0; i < MAX_HELD_REPLIES - 1 && i + 1 < held; i++)
			if (restore_reply(p, i) || store_reply(skb, p, had_checksum) ||
			    bpf_clone_redirect(skb, skb->ifindex, 0))
				return TC_ACT_SHOT;
		restore_reply(p, held - 1);
	}
	if (!p->reply_length || store_reply(skb, p, had_checksum))
		return TC_ACT_SHOT;
	return bpf_redirect(skb->ifindex, 0);
}
