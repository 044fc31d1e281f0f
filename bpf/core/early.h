/* SPDX-License-Identifier: MIT */
/*
 * Requests that arrive ahead of a hole, kept unexecuted until it fills. They are
 * in one cache for the device, out of every application's reach. It may refuse or
 * evict a packet, since only a cumulative ACK lets the requester forget one.
 */
#pragma once

#include "parse.h"

enum {
	EARLY_ENTRIES = 4096,
	/* Each packet has this many places, further apart than one QP's packets can be. */
	EARLY_WAYS = 4,
	EARLY_LIFETIME_NS = 200 * 1000 * 1000,
};

_Static_assert(EARLY_ENTRIES / EARLY_WAYS > MAX_EARLY, "a QP must not evict its own packets");

/* Names a packet for good: across PSN wraps, QP resets and reuse of the slot. */
struct early_name {
	__u64 secret;
	__u32 qpn, generation, laps, psn;
};

struct early_packet {
	__u32 lock;
	/* 0 if the entry is free. */
	__u16 length;
	__u16 lane;
	__u64 kept_at;
	struct early_name name;
	__u8 bytes[MAX_PACKET];
};

MAP(xr_early, ARRAY, __u32, struct early_packet, EARLY_ENTRIES);

static __always_inline struct early_name early_name(const struct packet *p, __u32 laps, __u32 psn)
{
	const struct owner *owner = element(&xr_owners, p->to.slot);

	return (struct early_name){owner ? owner->secret : 0, p->to.qpn, p->to.generation, laps,
				   psn};
}

static __always_inline struct early_packet *early_entry(const struct early_name *name, __u32 way)
{
	__u32 scattered = name->qpn * 0x9e3779b1u >> 16;

	return element(&xr_early, (scattered + name->psn + way * (EARLY_ENTRIES / EARLY_WAYS)) %
					  EARLY_ENTRIES);
}

static __always_inline bool holds(const struct early_packet *entry, const struct early_name *name)
{
	return entry->length && entry->name.psn == name->psn && entry->name.qpn == name->qpn &&
	       entry->name.laps == name->laps && entry->name.generation == name->generation &&
	       entry->name.secret == name->secret;
}

STAGE keep_early(struct packet *p)
{
	NOT_NULL(p);

	struct early_name name =
		early_name(p, p->next.laps + (p->h.psn < p->next.expected_psn), p->h.psn);
	__u8 *packet = p->datagram + AT_MOST(p->h.packet_at, MAX_DATAGRAM);
	__u64 length = AT_MOST(p->h.packet_length, MAX_PACKET), now = arrival_time(p);
	struct bpf_dynptr view;

	for (__u32 way = 0; way < EARLY_WAYS && length == p->h.packet_length; way++) {
		struct early_packet *entry = early_entry(&name, way);
		bool free;

		if (!entry || !try_lock(&entry->lock))
			continue;
		free = !entry->length || entry->name.qpn == name.qpn ||
		       (__s64)(now - entry->kept_at) > EARLY_LIFETIME_NS;
		if (free) {
			bpf_dynptr_from_mem(entry->bytes, MAX_PACKET, 0, &view);
			bpf_dynptr_write(&view, 0, packet, length, 0);
			entry->length = length;
			entry->lane = p->to.lane;
			entry->kept_at = now;
			entry->name = name;
		}
		unlock(&entry->lock);
		if (free)
			return GO_ON;
	}
	return STOP;
}

/* Moves the expected packet from the cache to MAX_DATAGRAM. Returns its length or 0. */
STAGE take_early(struct packet *p, const struct responder *responder)
{
	NOT_NULL(p);
	NOT_NULL(responder);

	struct early_name name = early_name(p, responder->laps, responder->expected_psn);
	struct bpf_dynptr view;

	for (__u32 way = 0; way < EARLY_WAYS && !responder->nak_sent; way++) {
		struct early_packet *entry = early_entry(&name, way);
		__u64 length = 0;

		if (!entry || !holds(entry, &name) || !lock(p, &entry->lock))
			continue;
		if (holds(entry, &name)) {
			length = AT_MOST(entry->length, MAX_PACKET);
			bpf_dynptr_from_mem(entry->bytes, MAX_PACKET, 0, &view);
			bpf_dynptr_read(p->datagram + MAX_DATAGRAM, length, &view, 0, 0);
			entry->length = 0;
			p->to.lane = entry->lane % MAX_LANES;
		}
		unlock(&entry->lock);
		if (length)
			return length;
	}
	return 0;
}
