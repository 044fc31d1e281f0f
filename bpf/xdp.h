/* SPDX-License-Identifier: MIT */
/* The XDP hook: it copies a frame out for the rules, and turns the frame into their reply. */
#pragma once

#include "core/responder.h"

static __always_inline __u32 first_buffer_length(const struct xdp_md *ctx)
{
	__u64 length = (long)READ_ONCE(ctx->data_end) - (long)READ_ONCE(ctx->data);

	/* Otherwise the compiler may spill half a pointer, which Linux 6.12 refuses. */
	barrier_var(length);
	return length;
}

/* Is find_roce for headers that may lie in fragments: mlx5 leaves the first buffer empty. */
static __noinline __u32 classify_copy(struct xdp_md *ctx, bool local, __u32 *vlan)
{
	__u8 headers[MAX_HEADERS] __attribute__((aligned(8))) = {};
	__u64 length = AT_MOST(bpf_xdp_get_buff_len(ctx), sizeof(headers));

	if (!AT_LEAST(length, 1) || bpf_xdp_load_bytes(ctx, 0, headers, length))
		return 0;
	if (!local)
		note_pause(headers, headers + length);
	return find_roce(headers, headers + length, vlan);
}

/* Returns the offset of a RoCE frame's IP header, or else 0. It notes a pause frame. */
static __always_inline __u32 classify(struct xdp_md *ctx, bool local, __u32 *vlan)
{
	const __u8 *frame = (void *)(long)ctx->data, *end = (void *)(long)ctx->data_end;
	__u32 offset = find_roce(frame, end, vlan);

	if (offset)
		return offset;
	if (frame + ETH_LEN > end || be16(frame + ETH_LEN - 2) == ETHERTYPE_MAC_CONTROL ||
	    (frame + MAX_HEADERS > end && bpf_xdp_get_buff_len(ctx) > end - frame))
		return classify_copy(ctx, local, vlan);
	return 0;
}

/* Copies a short datagram that lies in one piece, and returns the bytes there, or else 0. */
static __always_inline __u64 load_short(struct xdp_md *ctx, struct packet *p, __u32 offset)
{
	const __u8 *ip = (__u8 *)(long)ctx->data + offset, *end = (void *)(long)ctx->data_end;
	__u64 length = end - ip;

	if (length > SHORT_COPY ||
	    !copy_words_within(p->datagram, ip, length & ~3, SHORT_COPY, ip, end, true))
		return 0;
	return claimed_length(p->datagram) <= length ? length : 0;
}

/* Copies the datagram into the workspace, fragments and all. Returns its length, or else 0. */
static __always_inline __u64 load_datagram(struct xdp_md *ctx, struct packet *p, __u32 offset)
{
	__u64 length = load_short(ctx, p, offset);

	if (length)
		return length;
	length = AT_MOST(bpf_xdp_get_buff_len(ctx) - offset, MAX_DATAGRAM);
	return AT_LEAST(length, 1) && !bpf_xdp_load_bytes(ctx, offset, p->datagram, length) ? length
											    : 0;
}

STAGE capture_frame(struct xdp_md *ctx, struct packet *p, bool outgoing)
{
	NOT_NULL(p);

	__u64 length = AT_MOST(bpf_xdp_get_buff_len(ctx), MAX_DATAGRAM);

	if (!AT_LEAST(length, 1) || bpf_xdp_load_bytes(ctx, 0, capture_entry(p) + 1, length))
		return STOP;
	return submit_capture(p, length, outgoing);
}

/* Lengthens the frame, and returns by how much. A small frame has little room at its tail. */
STEP grow_frame(struct xdp_md *ctx, int growth)
{
	/* Even a first buffer that was empty must end up holding an Ethernet header. */
	int head = growth < ETH_LEN ? ETH_LEN : AT_MOST(growth, REPLY_GROWTH);

	if (!bpf_xdp_adjust_tail(ctx, growth))
		return growth;
	if (bpf_xdp_adjust_head(ctx, -head))
		return 0;
	return growth > head && !bpf_xdp_adjust_tail(ctx, growth - head) ? growth : head;
}

/* Tells the rules what a frame of at least length bytes can become. */
static __always_inline void make_room(struct xdp_md *ctx, struct packet *p,
				      const struct device *device, int length)
{
	struct envelope *e = &p->envelope;
	int growth;

	if (!e->local && !device->replies)
		return;
	e->reply_room = length;
	if (length >= MAX_REPLY_FRAME || (growth = longest_reply(p) - length) <= 0)
		return;
	e->reply_room += grow_frame(ctx, growth);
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
STAGE clear_padding(struct xdp_md *ctx, struct packet *p, __u32 at)
{
	NOT_NULL(p);

	for (int piece = 0; piece <= 0xffff / sizeof(p->zeros); piece++) {
		__u64 length = AT_MOST(bpf_xdp_get_buff_len(ctx) - at, sizeof(p->zeros));

		if (!AT_LEAST(length, 1))
			return GO_ON;
		if (bpf_xdp_store_bytes(ctx, at, p->zeros, length))
			return STOP;
		at += length;
	}
	return STOP;
}

/*
 * Writes the reply over the frame, which only ever shrinks from its front. If a program
 * cuts a fragment off the tail, many kernels and drivers free a page wrongly, or go on to
 * send the old length. So fragments stay as Ethernet padding, cleared if split says that
 * they held part of the datagram.
 */
STEP send_reply(struct xdp_md *ctx, struct packet *p, bool split)
{
	__u64 link = link_length(&p->reply_path), length = seal_reply(p);
	int excess = first_buffer_length(ctx) - link - length;

	if (!AT_LEAST(length, 1) || (excess > 0 && bpf_xdp_adjust_head(ctx, excess)) ||
	    (split && clear_padding(ctx, p, link + length)))
		return STOP;
	if (store_short(ctx, p, link, length))
		return GO_ON;
	return bpf_xdp_store_bytes(ctx, 0, p->reply_path.link, link) ||
	       bpf_xdp_store_bytes(ctx, link, p->reply.bytes, length);
}

/* Returns the verdict on a RoCE frame, whose datagram was at offset and has been opened. */
STEP handle_frame(struct xdp_md *ctx, struct packet *p, __u32 offset, __u32 vlan)
{
	const struct device *device = element(&xr_device, 0);
	struct counters *counters = element(&xr_counters, 0);
	struct envelope *e = &p->envelope;
	__u32 length = offset + e->length;
	bool split = length > first_buffer_length(ctx);

	if (!device || !counters)
		return XDP_PASS;
	if (!addressed_to_us(p, device, vlan)) {
		/* This is how the library shows what it sends to the network. */
		if (device->capturing && e->local)
			capture_frame(ctx, p, true);
		return XDP_PASS;
	}
	if (device->capturing)
		capture_frame(ctx, p, false);
	if (!firewall_allows(p, vlan, 1))
		return XDP_PASS;
	if (check_datagram(p, counters, offset))
		return XDP_DROP;
	if (e->congested) {
		e->sender = (__u64)vlan << 48;
		bpf_xdp_load_bytes(ctx, MAC_LEN, &e->sender, MAC_LEN);
	}
	make_room(ctx, p, device, length);
	deliver_datagram(p, device);

	if (!p->reply_length || send_reply(ctx, p, split))
		return XDP_DROP;
	count_reply(p, counters);
	if (device->capturing && !e->local)
		capture_frame(ctx, p, true);
	return XDP_TX;
}

static __always_inline int receive_frame(struct xdp_md *ctx, bool local, __u32 caller)
{
	__u32 vlan = 0, offset = classify(ctx, local, &vlan), length;
	int verdict = XDP_PASS;
	struct packet *p;

	if (!offset)
		return XDP_PASS;
	if (!(p = claim_workspace()))
		return XDP_DROP;
	if ((length = load_datagram(ctx, p, offset))) {
		open_datagram(p, length, local, caller);
		verdict = handle_frame(ctx, p, offset, vlan);
	}
	release_workspace(p);
	return verdict;
}

/* Attached to the interface. */
SEC("xdp.frags")
int xroce_receive(struct xdp_md *ctx)
{
	return receive_frame(ctx, false, 0);
}

/* Run by applications, for frames to the device's own addresses. */
SEC("xdp.frags")
int xroce_local(struct xdp_md *ctx)
{
	struct ticket ticket;

	if (bpf_xdp_load_bytes(ctx, 0, &ticket, sizeof(ticket)) || !ticket_is_valid(&ticket) ||
	    bpf_xdp_adjust_head(ctx, sizeof(ticket))) {
		COUNT(drop_bad_ticket);
		return XDP_DROP;
	}
	return receive_frame(ctx, true, ticket.slot) == XDP_TX ? XDP_TX : XDP_DROP;
}
