/* SPDX-License-Identifier: MIT */
/*
 * The filter of the agent's raw sockets, which see UDP once netfilter has let it in. It
 * delivers what a hook has passed to the kernel (core/firewall.h), and queues nothing.
 * It cannot reply, so the library does.
 */
#pragma once

#include "tc.h"

/* A raw IPv4 socket's buffer starts at the IP header, and an IPv6 one's behind it. */
static __always_inline __u32 udp_offset(const struct __sk_buff *skb)
{
	return skb->protocol == bpf_htons(ETHERTYPE_IPV6) ? 0 : IPV4_LEN;
}

/* Is open_skb for such a buffer. */
STEP open_allowed(struct __sk_buff *skb, struct packet *p)
{
	__u64 length = skb->gso_size ? UDP_LEN : skb->len - udp_offset(skb);
	__u64 header = udp_offset(skb) ? IPV4_LEN : IPV6_LEN;
	__u8 *ip = p->datagram;

	length = AT_MOST(length, MAX_DATAGRAM - IPV4_LEN);
	if (!AT_LEAST(length, 1) ||
	    bpf_skb_load_bytes_relative(skb, 0, ip, header, BPF_HDR_START_NET) ||
	    bpf_skb_load_bytes(skb, udp_offset(skb), ip + header, length))
		return STOP;
	/* Options and extension headers were never RoCE's. */
	if (header == IPV4_LEN ? ip[0] != 0x45 : ip[6] != PROTOCOL_UDP)
		return STOP;
	open_datagram(p, AT_MOST(header + length, MAX_DATAGRAM), false, 0);
	return GO_ON;
}

STEP deliver_allowed(struct __sk_buff *skb, struct packet *p)
{
	const struct device *device = element(&xr_device, 0);
	struct segmenter s = {.past_hook = true};
	struct peer *peer;

	if (!device || open_allowed(skb, p) || !addressed_to_us(p, device, 0) ||
	    !(peer = find_peer(p)))
		return STOP;
	s.vlan = peer->vlan;
	start_segmenter(skb, p, &s, udp_offset(skb));
	receive_all(skb, p, &s);
	note_allowed(p, peer, packets_in(skb));
	return GO_ON;
}

SEC("socket")
int xroce_allowed(struct __sk_buff *skb)
{
	struct packet *p;
	__u16 port;

	if (bpf_skb_load_bytes(skb, udp_offset(skb) + 2, &port, sizeof(port)) ||
	    port != bpf_htons(ROCE_PORT) || skb->hash == STEERED_HASH || !(p = claim_workspace()))
		return 0;
	deliver_allowed(skb, p);
	release_workspace(p);
	return 0;
}
