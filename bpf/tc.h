/* SPDX-License-Identifier: MIT */
/*
 * The tc hook. It runs after GRO, so a socket buffer may be a train: one set of IP and UDP
 * headers, and then the packets of several datagrams. It hands the rules each datagram as
 * the wire has it, and afterwards turns the buffer into their replies.
 *
 * Nothing here writes through skb->data. If it did, the kernel would first unshare every
 * cloned buffer that passes, which is all TCP across a veth.
 */
#pragma once

#include "steer.h"
#include "tc_reply.h"

enum {
	/* Leaves the buffer to the next program or filter, and then to the stack. */
	NEXT_PROGRAM = TC_ACT_UNSPEC,
};

/* Is find_roce for headers that may lie in fragments. */
static __noinline __u32 classify_skb_copy(struct __sk_buff *skb)
{
	__u8 headers[MAX_HEADERS] __attribute__((aligned(8))) = {};
	__u64 length = AT_MOST(skb->len, sizeof(headers));
	__u32 vlan;

	if (!AT_LEAST(length, 1) || bpf_skb_load_bytes(skb, 0, headers, length))
		return 0;
	note_pause(headers, headers + length);
	return find_roce(headers, headers + length, &vlan);
}

/* The kernel has moved any first tag out of the frame, so one that is left is a second. */
static __always_inline bool is_roce(struct __sk_buff *skb)
{
	const __u8 *frame = (void *)(long)skb->data, *end = (void *)(long)skb->data_end;
	__u32 vlan, offset = find_roce(frame, end, &vlan);

	if (!offset && (skb->protocol == bpf_htons(ETHERTYPE_MAC_CONTROL) ||
			(frame + MAX_HEADERS > end && skb->len > end - frame)))
		offset = classify_skb_copy(skb);
	return offset == ETH_LEN &&
	       (!skb->vlan_present || skb->vlan_proto == bpf_htons(ETHERTYPE_VLAN));
}

static __always_inline __u32 vlan_id(const struct __sk_buff *skb)
{
	return skb->vlan_present ? skb->vlan_tci & VLAN_ID : 0;
}

/* Captures the datagram in the workspace, with the tag that it came with. */
STAGE capture_datagram(struct __sk_buff *skb, struct packet *p)
{
	NOT_NULL(p);

	__u16 *link = (__u16 *)(capture_entry(p) + 1);

	if (bpf_skb_load_bytes(skb, 0, link, ETH_LEN))
		return STOP;
	if (!skb->vlan_present)
		return capture_behind(p, ETH_LEN, p->datagram, p->envelope.length, false);
	link[8] = link[6];
	link[7] = bpf_htons(skb->vlan_tci);
	link[6] = bpf_htons(ETHERTYPE_VLAN);
	return capture_behind(p, ETH_LEN + VLAN_LEN, p->datagram, p->envelope.length, false);
}

/*
 * A plain ACK stays in the workspace while packets of its QP follow, for a later reply to
 * replace. Any other reply is held until the train has been read.
 */
static __always_inline void make_way_for_reply(struct packet *p, struct segmenter *s)
{
	if (p->reply_length &&
	    (!p->reply_yields || p->replies_bundled || s->replying_qpn != p->h.dest_qpn)) {
		hold_reply(p, s->held++);
		forget_reply(p);
	}
	s->replying_qpn = p->h.dest_qpn;
	p->envelope.reply_room = s->may_reply && s->held < MAX_HELD_REPLIES ? MAX_REPLY_FRAME : 0;
}

/* Handles the datagram in the workspace. */
STAGE receive_datagram(struct __sk_buff *skb, struct packet *p, struct segmenter *s)
{
	NOT_NULL(p);
	NOT_NULL(s);

	const struct device *device = element(&xr_device, 0);
	struct counters *counters = element(&xr_counters, 0);
	struct envelope *e = &p->envelope;
	int damaged;

	if (!device || !counters)
		return STOP;
	if (s->only_capture)
		return capture_datagram(skb, p);
	e->past_hook = s->past_hook;
	count_datagram(p, counters, s->vlan || skb->vlan_present ? ETH_LEN + VLAN_LEN : ETH_LEN);
	damaged = check_envelope(p) || check_segment_icrc(p, s);
	if (device->capturing && !s->past_hook)
		capture_datagram(skb, p);
	if (damaged || parse_datagram(p, counters))
		return STOP;
	if (e->congested) {
		e->sender = (__u64)s->vlan << 48;
		bpf_skb_load_bytes_relative(skb, MAC_LEN, &e->sender, MAC_LEN, BPF_HDR_START_MAC);
	}
	make_way_for_reply(p, s);
	deliver_packets(p, device);
	return GO_ON;
}

/* Handles the next packet of a train. One that is damaged is lost alone, as on the wire. */
STAGE segment_step(struct __sk_buff *skb, struct packet *p, struct segmenter *s)
{
	NOT_NULL(s);

	if (load_segment(skb, p, s))
		return STOP;
	receive_datagram(skb, p, s);
	s->index++;
	return s->offset >= skb->len;
}

STEP receive_all(struct __sk_buff *skb, struct packet *p, struct segmenter *s)
{
	forget_reply(p);
	if (!s->stride)
		return receive_datagram(skb, p, s);
	for (int packet = 0; packet < MAX_TRAIN_PACKETS; packet++)
		if (segment_step(skb, p, s))
			return GO_ON;
	return DROP(bad_length);
}

/* Returns the verdict on a RoCE frame. */
STEP handle_skb(struct __sk_buff *skb, struct packet *p)
{
	const struct device *device = element(&xr_device, 0);
	struct segmenter s = {};
	bool steered;

	if (!device || open_skb(skb, p) || !addressed_to_us(p, device, vlan_id(skb)))
		return NEXT_PROGRAM;
	s.vlan = vlan_id(skb);
	start_segmenter(skb, p, &s, ETH_LEN + bth_offset(p->envelope.ipv6) - UDP_LEN);
	steered = !steer(skb, p, &s);
	s.only_capture = steered || !firewall_allows(p, s.vlan, packets_in(skb));
	if (!s.only_capture)
		s.may_reply = device->replies && (!s.stride || prepare_train_replies(skb));
	if (!s.only_capture || device->capturing)
		receive_all(skb, p, &s);
	if (s.only_capture)
		return steered ? TC_ACT_OK : NEXT_PROGRAM;
	/* This run may have interrupted the very process that has the lock. */
	if (p->envelope.lock_timed_out && !s.stride && !p->envelope.multicast && !p->reply_length &&
	    !assign_socket(skb, p->to.slot, WAKE_ON_ANY | WAKE_ON_WORK))
		return TC_ACT_OK;
	return send_replies(skb, p, s.held);
}

/* Attached to the interface, by tcx or as a clsact filter. */
SEC("tc")
int xroce_ingress(struct __sk_buff *skb)
{
	struct packet *p;
	int verdict;

	if (!is_roce(skb))
		return NEXT_PROGRAM;
	if (!(p = claim_workspace()))
		return TC_ACT_SHOT;
	verdict = handle_skb(skb, p);
	release_workspace(p);
	return verdict;
}
