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

#include "tc_reply.h"

enum {
	/* The kernel's UDP_MAX_SEGMENTS. */
	MAX_TRAIN_PACKETS = 128,
	/* Leaves the buffer to the next program or filter, and then to the stack. */
	NEXT_PROGRAM = TC_ACT_UNSPEC,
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

	if (!device || open_skb(skb, p) || !addressed_to_us(p, device, vlan_id(skb)))
		return NEXT_PROGRAM;
	s.vlan = vlan_id(skb);
	s.only_capture = !firewall_allows(p, s.vlan, packets_in(skb));
	if (s.only_capture && !device->capturing)
		return NEXT_PROGRAM;
	start_segmenter(skb, p, &s, ETH_LEN + bth_offset(p->envelope.ipv6) - UDP_LEN);
	s.may_reply = device->replies && (!s.stride || prepare_train_replies(skb));
	receive_all(skb, p, &s);
	if (s.only_capture)
		return NEXT_PROGRAM;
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
