/* SPDX-License-Identifier: MIT */
/*
 * How long a packet's reply can be, so that a hook can make room before the packet
 * is delivered. This is only an estimate, from unchecked headers and a QP that is
 * not locked. A reply that turns out longer is left to the library.
 */
#pragma once

#include "reply.h"

enum {
	MAX_REPLY_FRAME = ETH_LEN + VLAN_LEN + MAX_REPLY,
	/* These count from the BTH through the pad. */
	ACK_LEN = BTH_LEN + AETH_LEN,
	SELECTIVE_ACK_LEN = ACK_LEN + sizeof(__u64),
};

/* The response to a READ of length bytes, an atomic, a FLUSH or an ATOMIC WRITE. */
static __always_inline __u32 response_length(__u8 operation, __u32 length)
{
	if (operation == OP_READ)
		return ACK_LEN + (length <= MAX_INSTANT_READ ? (length + 3) & ~3 : 0);
	if (operation == OP_COMPARE_SWAP || operation == OP_FETCH_ADD)
		return ACK_LEN + ATOMIC_ACK_ETH_LEN;
	return ACK_LEN;
}

/* A pass over the packets of a bundle. Offsets are into the datagram. */
struct bundle_scan {
	__u32 at, end;
	__u32 responses;
	/* A reply needs a BTH of its own once a packet follows the first response. */
	__u32 header;
};

STAGE scan_bundled(const struct packet *p, struct bundle_scan *scan)
{
	NOT_NULL(p);
	NOT_NULL(scan);

	const __u8 *bth = p->datagram + AT_MOST(scan->at, MAX_DATAGRAM);
	const volatile struct opcode *op = &opcodes[bth[0]];
	__u32 length = be32(bth + 4);

	if (length < BTH_LEN || length > scan->end - scan->at)
		return STOP;
	if (scan->responses)
		scan->header = BTH_LEN;
	if (op->operation >= OP_READ)
		scan->responses += response_length(op->operation, be32(bth + op->reth + 12));
	else if (scan->responses && bth[8] & BTH_ACKREQ)
		scan->responses += ACK_LEN;
	scan->at += length;
	return GO_ON;
}

/* The responses to the bundle whose header has been parsed, and the ACKs that join them. */
STAGE bundle_response_length(const struct packet *p)
{
	NOT_NULL(p);

	struct bundle_scan scan = {p->h.payload_at, p->h.payload_at + p->h.payload_length};

	for (int packet = 0; packet < MAX_BUNDLE_PACKETS; packet++)
		if (scan_bundled(p, &scan))
			break;
	return scan.header + scan.responses;
}

/* Returns the length of the longest frame that the parsed packet should draw, or 0. */
STEP longest_reply(const struct packet *p)
{
	const struct headers *h = &p->h;
	const struct qp *qp;
	__u32 length, link;

	if (h->op.operation >= OP_RESPONSE ||
	    !(qp = inner_element(&xr_qps, h->dest_qpn >> QP_INDEX_BITS, h->dest_qpn % MAX_QPS)) ||
	    qp->service == SERVICE_UC || qp->service == SERVICE_UD)
		return 0;
	/* The packet may fill a hole, behind which any request can be waiting. */
	if (qp->responder.early_span)
		return MAX_REPLY_FRAME;
	if (h->op.operation == OP_REQUEST_BUNDLE)
		length = bundle_response_length(p);
	else
		length = response_length(h->op.operation, h->length);
	if (length < SELECTIVE_ACK_LEN && h->psn != qp->responder.expected_psn)
		length = SELECTIVE_ACK_LEN;
	link = qp->paths[0].tagged || qp->paths[1].tagged ? ETH_LEN + VLAN_LEN : ETH_LEN;
	return link + AT_MOST(bth_offset(p->envelope.ipv6) + length + ICRC_LEN, MAX_REPLY);
}
