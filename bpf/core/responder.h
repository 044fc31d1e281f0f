/* SPDX-License-Identifier: MIT */
/*
 * The responder's rules. They work on a datagram in the workspace, and never see the
 * context of the hook that brought it. A hook goes through these steps:
 *
 *   find_roce        is it RoCE? If not, note_pause
 *   claim_workspace  and copy the frame, from its IP header on, to p->datagram
 *   open_datagram    and then addressed_to_us: if not, the frame is the kernel's
 *   firewall_allows  if not, the frame is the kernel's too, and may come back by allowed.h
 *   check_datagram   is it intact?
 *   longest_reply    make room for that much, and say in p->envelope.reply_room what there is
 *   deliver_datagram
 *   seal_reply       and send p->reply, if p->reply_length is not 0
 *
 * Within deliver_datagram, a packet meets:
 *
 *   deliver.h   which QP, and may this sender reach it?
 *   sequence.h  new, duplicate or early?
 *   early.h     keeps an early one, if the two ends have agreed to
 *   request.h   opcode order, rights, receive, length, key
 *   commit.h    execute it here (memory.h, reply.h) or in the library (inbox.h)
 *
 * IBA is volume 1 of the InfiniBand Architecture Specification, release 1.4, and
 * RoCEv2 its Annex A17.
 */
#pragma once

#include "capture.h"
#include "deliver.h"
#include "firewall.h"
#include "pause.h"
#include "room.h"

/* Whether the ticket is that of a context, which may then deliver frames locally. */
static __always_inline bool ticket_is_valid(const struct ticket *ticket)
{
	const struct owner *owner;

	return ticket->slot < MAX_CONTEXTS && (owner = element(&xr_owners, ticket->slot)) &&
	       owner->live && owner->secret == ticket->secret;
}

/* Counts a datagram that followed link bytes of header. */
static __always_inline void count_datagram(const struct packet *p, struct counters *counters,
					   __u32 link)
{
	counters->rx_packets++;
	/* Like tx_bytes, it leaves out Ethernet's padding. */
	counters->rx_bytes += link + AT_MOST(claimed_length(p->datagram), p->envelope.length);
}

/* Parses the first BTH of a datagram that is intact. */
STEP parse_datagram(struct packet *p, struct counters *counters)
{
	const struct envelope *e = &p->envelope;
	__u32 bth = bth_offset(e->ipv6);

	if (e->congested)
		counters->ce_marked++;
	return parse_transport(p, bth, e->length - bth - ICRC_LEN);
}

STEP check_datagram(struct packet *p, struct counters *counters, __u32 link)
{
	count_datagram(p, counters, link);
	return check_envelope(p) || check_icrc(p) || parse_datagram(p, counters);
}

static __always_inline void forget_reply(struct packet *p)
{
	p->reply_length = p->replies_bundled = 0;
}

/* Delivers a parsed datagram. A plain ACK that p->reply holds may be replaced. */
static __always_inline void deliver_packets(struct packet *p, const struct device *device)
{
	p->envelope.arrived_at = device->frozen_clock;
	if (p->envelope.multicast)
		deliver_to_group(p);
	else
		deliver(p, p->h.dest_qpn);
}

static __always_inline void deliver_datagram(struct packet *p, const struct device *device)
{
	forget_reply(p);
	deliver_packets(p, device);
}
