/* SPDX-License-Identifier: MIT */
/* From a frame's bytes to its fields. */
#pragma once

#include "copy.h"

enum {
	/* As much of a frame as find_roce reads. */
	MAX_HEADERS = ETH_LEN + VLAN_LEN + MAX_IPV4_LEN + UDP_LEN,
};

static __always_inline void map_ipv4(struct gid *gid, const __u8 *address)
{
	__u32 *words = (__u32 *)gid->bytes;

	words[0] = words[1] = 0;
	words[2] = bpf_htonl(0xffff);
	words[3] = *(const __u32 *)address;
}

/* Finds a datagram to UDP port 4791, and returns its IP header's offset or else 0. */
static __always_inline __u32 find_roce(const __u8 *frame, const __u8 *end, __u32 *vlan)
{
	const __u8 *ip = frame + ETH_LEN, *udp;
	__u32 offset = ETH_LEN;

	if (frame + ETH_LEN + VLAN_LEN + IPV4_LEN > end)
		return 0;
	if (be16(ip - 2) == ETHERTYPE_VLAN) {
		*vlan = be16(ip) & VLAN_ID;
		ip += VLAN_LEN;
		offset += VLAN_LEN;
	}
	if (be16(ip - 2) == ETHERTYPE_IPV4 && ip[0] >> 4 == 4 && ip[9] == PROTOCOL_UDP &&
	    !(be16(ip + 6) & IPV4_FRAGMENT_OFFSET))
		udp = ip + AT_MOST((ip[0] & 0xf) * 4, MAX_IPV4_LEN);
	else if (be16(ip - 2) == ETHERTYPE_IPV6 && ip[0] >> 4 == 6 && ip[6] == PROTOCOL_UDP)
		udp = ip + IPV6_LEN;
	else
		return 0;
	barrier_var(udp);
	return udp + UDP_LEN <= end && be16(udp + 2) == ROCE_PORT ? offset : 0;
}

static __always_inline __u32 claimed_length(const __u8 *ip)
{
	return ip[0] >> 4 == 6 ? IPV6_LEN + be16(ip + 4) : be16(ip + 2);
}

/* Starts on the length bytes that the hook has put in p->datagram, and reads their addresses. */
static __always_inline void open_datagram(struct packet *p, __u32 length, bool local, __u32 caller)
{
	struct envelope *e = &p->envelope;
	const __u8 *ip = p->datagram;

	e->local = local;
	e->caller = caller;
	e->reply_room = e->bundled = e->left = 0;
	e->lock_timed_out = e->past_hook = e->in_process = false;
	e->length = length;
	e->ipv6 = ip[0] >> 4 == 6;
	if (e->ipv6) {
		e->source = *(const struct gid *)(ip + 8);
		e->dest = *(const struct gid *)(ip + 24);
		e->multicast = ip[24] == 0xff;
		e->congested = (ip[1] >> 4 & ECN_CE) == ECN_CE;
	} else {
		map_ipv4(&e->source, ip + 12);
		map_ipv4(&e->dest, ip + 16);
		e->multicast = ip[16] >> 4 == 0xe;
		e->congested = (ip[1] & ECN_CE) == ECN_CE;
	}
}

static __always_inline bool same_gid(const struct gid *a, const struct gid *b)
{
	const __u32 *x = (const __u32 *)a, *y = (const __u32 *)b;

	return !((x[0] ^ y[0]) | (x[1] ^ y[1]) | (x[2] ^ y[2]) | (x[3] ^ y[3]));
}

/* Priority-tagged frames, and those whose tag the driver took, count as untagged. */
static __always_inline bool addressed_to_us(struct packet *p, const struct device *device,
					    __u32 vlan)
{
	const struct gid *dest = &p->envelope.dest;
	__u64 version = READ_ONCE(device->addresses_version);
	const struct address *address;

	if (p->envelope.multicast)
		return bpf_map_lookup_elem(&xr_groups, dest);
	if (p->known.version != version || !same_gid(&p->known.gid, dest)) {
		full_barrier(&p->fence);
		if (!(address = bpf_map_lookup_elem(&xr_addresses, dest)))
			return false;
		p->known = (struct known_address){version, *dest, *address};
	}
	return !vlan || vlan == p->known.address.vlan;
}

static __always_inline __u32 bth_offset(bool ipv6)
{
	return (ipv6 ? IPV6_LEN : IPV4_LEN) + UDP_LEN;
}

/* Fills in the lengths and the checksum of a datagram's IP and UDP headers. */
static __always_inline void set_lengths(__u8 *ip, __u32 length, bool ipv6)
{
	if (ipv6) {
		*(__u16 *)(ip + 4) = *(__u16 *)(ip + IPV6_LEN + 4) = bpf_htons(length - IPV6_LEN);
		return;
	}
	*(__u16 *)(ip + 2) = bpf_htons(length);
	*(__u16 *)(ip + 10) = 0;
	barrier();
	*(__u16 *)(ip + 10) = ~ipv4_sum(ip);
	*(__u16 *)(ip + IPV4_LEN + 4) = bpf_htons(length - IPV4_LEN);
}

/* It has no options, is no fragment, and has the right checksum. */
static __always_inline bool ipv4_is_sound(const __u8 *ip)
{
	return ip[0] == 0x45 && !(be16(ip + 6) & IPV4_MORE_FRAGMENTS) && ipv4_sum(ip) == 0xffff;
}

/* Checks IP and UDP (RoCEv2 A17.3.4), and cuts Ethernet's padding off the datagram. */
STEP check_envelope(struct packet *p)
{
	struct envelope *e = &p->envelope;
	const __u8 *ip = p->datagram;
	__u32 length = claimed_length(ip), udp_length;

	if (e->ipv6) {
		udp_length = IPV6_LEN + be16(ip + IPV6_LEN + 4);
	} else {
		if (!ipv4_is_sound(ip))
			return DROP(bad_ip_header);
		udp_length = IPV4_LEN + be16(ip + IPV4_LEN + 4);
	}
	/* With such an empty datagram a peer asks its own firewall. */
	if (length == udp_length && length == bth_offset(e->ipv6))
		return STOP;
	if (length != udp_length || length > e->length || length % 4 ||
	    length < bth_offset(e->ipv6) + BTH_LEN + ICRC_LEN)
		return DROP(bad_length);
	e->length = length;
	return GO_ON;
}

static __always_inline void parse_extensions(struct headers *h, const __u8 *bth)
{
	const struct opcode *op = &h->op;
	__u8 at;

	if ((at = op->reth)) {
		h->address = be64(bth + at);
		h->key = be32(bth + at + 8);
		h->length = be32(bth + at + 12);
	} else if ((at = op->atomiceth)) {
		h->address = be64(bth + at);
		h->key = be32(bth + at + 8);
		h->length = sizeof(__u64);
		h->operand = be64(bth + at + 12);
		h->compare = be64(bth + at + 20);
	} else if ((at = op->aeth)) {
		h->syndrome = bth[at];
		h->msn = be32(bth + at) & PSN_MASK;
	} else if ((at = op->deth)) {
		h->qkey = be32(bth + at);
		h->source_qpn = be32(bth + at + 4) & PSN_MASK;
	}
	if ((at = op->imm | op->ieth))
		h->immediate = be32(bth + at);
	if ((at = op->xrceth))
		h->srq = be32(bth + at) & PSN_MASK;
	if ((at = op->feth))
		h->flush_scope = bth[at + 3];
	if ((at = op->atomicacketh))
		h->operand = be64(bth + at);
}

/* Reads the packet of length bytes, from BTH through pad, at offset in the datagram. */
STEP parse_transport(struct packet *p, __u32 offset, __u32 length)
{
	const __u8 *bth = p->datagram + AT_MOST(offset, LAST_OFFSET);
	const struct opcode *row = (const struct opcode *)&opcodes[bth[0]];
	struct headers *h = &p->h;
	__u32 overhead;

	barrier_var(row);
	/* The previous packet on this CPU may have been another context's. */
	__builtin_memset(h, 0, sizeof(*h));
	h->op = *row;
	h->opcode = bth[0];
	h->flags = bth[1];
	h->pkey = be16(bth + 2);
	h->dest_qpn = be32(bth + 4) & PSN_MASK;
	h->ack_wanted = bth[8] & BTH_ACKREQ;
	h->psn = be32(bth + 8) & PSN_MASK;
	if (h->flags & BTH_VERSION)
		return DROP(bad_version);

	overhead = h->op.payload + (h->flags >> 4 & 3);
	if (length < overhead)
		return DROP(bad_length);
	h->packet_at = offset;
	h->packet_length = length;
	h->payload_at = offset + h->op.payload;
	h->payload_length = length - overhead;
	parse_extensions(h, bth);
	return GO_ON;
}

/* Starts on the packets of the bundle whose own header has just been parsed. */
static __always_inline int open_bundle(struct packet *p)
{
	if (!p->h.payload_length || p->h.payload_length % 4)
		return DROP(bad_length);
	if (p->h.psn != BUNDLE_VERSION)
		return DROP(bad_version);
	p->envelope.cursor = p->h.payload_at;
	p->envelope.left = p->h.payload_length;
	return GO_ON;
}

/* Takes the next packet off a bundle, and returns its length or else 0. */
static __always_inline __u32 take_bundled(struct packet *p, __u32 *at)
{
	struct envelope *e = &p->envelope;
	/* The length is where the destination QP would be. */
	__u32 length = be32(p->datagram + AT_MOST(e->cursor, MAX_DATAGRAM) + 4);

	if (e->bundled++ == MAX_BUNDLE_PACKETS || length < BTH_LEN || length > e->left ||
	    length % 4) {
		COUNT(drop_bad_length);
		return 0;
	}
	*at = e->cursor;
	e->cursor += length;
	e->left -= length;
	return length;
}

/* A bundled packet must be of the QP's service, and travel the bundle's way. */
static __always_inline int check_bundled(struct packet *p, __u32 service, bool responses)
{
	__u8 operation = p->h.op.operation;

	if (p->h.opcode >> 5 != service ||
	    (responses ? operation != OP_RESPONSE : operation >= OP_REQUEST_BUNDLE))
		return DROP(wrong_service);
	COUNT(rx_bundled);
	return GO_ON;
}
