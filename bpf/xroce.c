// SPDX-License-Identifier: MIT
//go:build ignore

/*
 * The NIC. A frame meets the stages in this order:
 *
 *   parse.h     is it RoCE, and for us?
 *   icrc.h      is it intact?
 *   deliver.h   which QP, and may this sender reach it?
 *   sequence.h  new, duplicate or early?
 *   early.h     keeps an early one, if the two ends have agreed to
 *   request.h   opcode order, rights, receive, length, key
 *   commit.h    execute it here (memory.h, reply.h) or in the library (inbox.h)
 */
#include "capture.h"
#include "deliver.h"
#include "pause.h"
#include "stream.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* Clang describes a type in full only if a variable uses it. Go's types come from that. */
#define DESCRIBE(kind, name) const kind name *described_##name __attribute__((unused))
DESCRIBE(enum, accepts);
DESCRIBE(enum, access);
DESCRIBE(enum, action);
DESCRIBE(enum, extension);
DESCRIBE(enum, fault);
DESCRIBE(enum, flag);
DESCRIBE(enum, limit);
DESCRIBE(enum, liveness);
DESCRIBE(enum, notice);
DESCRIBE(enum, operation);
DESCRIBE(enum, receive_kind);
DESCRIBE(enum, reply);
DESCRIBE(enum, routing);
DESCRIBE(enum, wake);
DESCRIBE(struct, captured);
DESCRIBE(struct, context);
DESCRIBE(struct, inbox);
DESCRIBE(struct, key);
DESCRIBE(struct, page_bytes);
DESCRIBE(struct, qp);
DESCRIBE(struct, recv_queue);
DESCRIBE(struct, ticket);

/* Returns the verdict on a RoCE frame, whose IP header is at offset. */
STEP handle_frame(struct xdp_md *ctx, struct packet *p, __u32 offset, __u32 vlan)
{
	const struct device *device = element(&xr_device, 0);
	struct counters *counters = element(&xr_counters, 0);
	struct envelope *e = &p->envelope;
	__u32 bth;

	if (!device || !counters || load_datagram(ctx, p, offset))
		return XDP_PASS;
	if (!addressed_to_us(p, device, vlan)) {
		/* This is how the library shows what it sends to the network. */
		if (device->capturing && e->local)
			capture(ctx, p, true);
		return XDP_PASS;
	}
	if (device->capturing)
		capture(ctx, p, false);
	counters->rx_packets++;
	/* Like tx_bytes, it leaves out Ethernet's padding. */
	counters->rx_bytes += offset + AT_MOST(claimed_length(p->datagram), e->length);
	if (check_envelope(p) || check_icrc(p))
		return XDP_DROP;
	if (e->congested) {
		counters->ce_marked++;
		e->sender = (__u64)vlan << 48;
		bpf_xdp_load_bytes(ctx, MAC_LEN, &e->sender, MAC_LEN);
	}
	e->arrived_at = device->frozen_clock;
	e->may_reply = e->local || device->replies;

	p->reply_length = p->replies_bundled = 0;
	bth = bth_offset(e->ipv6);
	handle_packet(ctx, p, bth, e->length - bth - ICRC_LEN);
	if (!e->local)
		note_stream(p, counters);
	/* The verifier knows nothing of what a stage returns. */
	if (e->knock_port)
		return knock(ctx, p, offset) == XDP_PASS ? XDP_PASS : XDP_DROP;
	if (!p->reply_length || send_reply(ctx, p) != XDP_TX)
		return XDP_DROP;
	if (device->capturing && !e->local)
		capture(ctx, p, true);
	return XDP_TX;
}

/* Is find_roce for headers that may lie in fragments: mlx5 leaves the first buffer empty. */
static __noinline __u32 classify_copy(struct xdp_md *ctx, bool local, __u32 *vlan)
{
	__u8 headers[MAX_HEADERS] __attribute__((aligned(8))) = {};
	__u64 length = AT_MOST(bpf_xdp_get_buff_len(ctx), sizeof(headers));

	if (!length || bpf_xdp_load_bytes(ctx, 0, headers, length))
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

static __always_inline int receive_frame(struct xdp_md *ctx, bool local, __u32 caller)
{
	__u32 vlan = 0, offset = classify(ctx, local, &vlan);
	struct packet *p;
	int verdict;

	if (!offset)
		return XDP_PASS;
	if (!(p = claim_workspace()))
		return XDP_DROP;
	p->envelope.impatient = p->envelope.resized = false;
	p->envelope.knock_port = 0;
	p->envelope.bundled = p->envelope.left = 0;
	p->envelope.local = local;
	p->envelope.caller = caller;
	verdict = handle_frame(ctx, p, offset, vlan);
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
	const struct owner *owner;
	struct ticket ticket;

	if (bpf_xdp_load_bytes(ctx, 0, &ticket, sizeof(ticket)) || ticket.slot >= MAX_CONTEXTS ||
	    !(owner = element(&xr_owners, ticket.slot)) || !owner->live ||
	    owner->secret != ticket.secret || bpf_xdp_adjust_head(ctx, sizeof(ticket))) {
		COUNT(drop_bad_ticket);
		return XDP_DROP;
	}
	return receive_frame(ctx, true, ticket.slot) == XDP_TX ? XDP_TX : XDP_DROP;
}
