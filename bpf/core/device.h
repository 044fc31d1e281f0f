/* SPDX-License-Identifier: MIT */
/* What only the agent writes. No application can reach these records. */
#pragma once

#include <linux/types.h>

#include "wire.h"

enum limit {
	/* Raise this with any change to a record that Go or a running agent shares. */
	LAYOUT_VERSION = 3,

	/* A QP number is its context's slot, then its index within the context. */
	QP_INDEX_BITS = 14,
	MAX_QPS = 1 << QP_INDEX_BITS,
	/* The last slot would hold the multicast QP number. */
	MAX_CONTEXTS = (1 << (24 - QP_INDEX_BITS)) - 1,
	/* The context that holds QP 1, for as long as an agent runs. */
	AGENT_SLOT = 0,
	MAX_SRQS = 4096,
	/* A key is 8 random bits, the index of its record, and the 8-bit tag. */
	MAX_KEYS = 1 << 16,
	/* READs and atomics that one QP may have outstanding. */
	MAX_READS = 16,
	MAX_CPUS = 1024,
	/* How far past the expected PSN selective retransmission keeps packets. */
	MAX_EARLY = 512,
	MAX_BUNDLE_PACKETS = 128,
	/* A QP's source ports differ only in their low bits, the lane. */
	MAX_LANES = 64,
	/* The packets that one QP's requester keeps in flight: half of a veth's ring. */
	REQUESTER_WINDOW = 128,

	/* The longest datagram and the longest reply, from the IP header through the ICRC. */
	MAX_DATAGRAM = 9216,
	MAX_REPLY = 512,
	/*
	 * By how much a requester may expect a reply to outgrow the frame that asked:
	 * XDP's headroom, less what the kernel keeps there.
	 */
	REPLY_GROWTH = 216,

	/* Device memory is segments of pages; an address is segment << 32 | offset. */
	PAGE_BYTES = 2 << 20,
	MAX_SEGMENTS = 64,
	INBOX_BYTES = 4 << 20,
	/* An entry of the inbox is a record and its payload, in whole cache lines. */
	ENTRY_ALIGN = 64,
	MAX_ENTRY = MAX_PAYLOAD + 3 * ENTRY_ALIGN,
	/* A BPF ring buffer is whole pages, which on arm64 can be this large. */
	SMALLEST_RING = 64 << 10,
	DOORBELL_BYTES = SMALLEST_RING,

	TICKET_LEN = 16,
	MAX_ADDRESSES = 1024,
	MAX_GROUPS = 1024,
	MAX_GROUP_MEMBERS = 64,
};

struct device {
	__u32 layout_version;
	/* Whether the hook can send replies. If not, the library sends every answer. */
	__u32 replies;
	/* If not 0, the time to stamp on packets: a simulated network sets it. */
	__u64 frozen_clock;
	/* In Mbit/s: a pause frame's times are in bits. */
	__u32 link_speed;
	/* Whether xr_capture holds a ring. */
	__u32 capturing;
	/* Never 0. It changes after each change to xr_addresses. */
	__u64 addresses_version;
};

/* Until when the link's other end has paused each priority. Contexts may read it. */
struct pauses {
	__u64 until[8];
};

/* Precedes each frame in the capture ring. */
struct captured {
	__u64 at;
	__u32 length;
	__u32 outgoing;
};

/* Who holds a context slot. */
struct owner {
	__u32 live;
	__u32 pid;
	__u32 uid;
	/* The queue that its AF_XDP socket holds, or -1. */
	__s16 queue;
	/* That of the UDP socket to which its trains are steered. */
	__u16 port;
	__u64 secret;
	/* A number for the process: a PID may be reused while no agent watches. */
	__u64 process;
};

/* Precedes a frame that an application delivers to a local address. */
struct ticket {
	__u64 slot;
	__u64 secret;
};

_Static_assert(sizeof(struct ticket) == TICKET_LEN, "a local link leaves this much room");

/* An IPv6 address, or an IPv4 one as ::ffff:a.b.c.d. */
struct gid {
	__u8 bytes[16];
} __attribute__((aligned(4)));

struct address {
	__u32 vlan;
};

struct group {
	__u32 count;
	__u32 qpns[MAX_GROUP_MEMBERS];
};
