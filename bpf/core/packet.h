/* SPDX-License-Identifier: MIT */
/* The per-CPU workspace in which a packet is checked, from parsing to its reply. */
#pragma once

#include <bpf/bpf_endian.h>

#include "opcode.h"
#include "sync.h"

/*
 * A stage is a global function, which the verifier checks once whoever calls it.
 * A step is inlined: with return thunks, a call costs more than most checks do.
 */
#define STAGE __noinline int
#define STEP static __always_inline int

/* No caller passes NULL to a stage, but before Linux 6.8 the verifier cannot be told so. */
#define NOT_NULL(pointer)                                                                          \
	if (!(pointer))                                                                            \
	return 0

/* Unless it says otherwise, each returns GO_ON, or STOP once it has counted why. */
enum {
	GO_ON,
	STOP
};
#define DROP(reason) (COUNT(drop_##reason), STOP)

enum {
	/* From the BTH through the pad. */
	MAX_PACKET = MAX_PAYLOAD + 64,
	/* An early packet whose turn has come is put back after the datagram. */
	LAST_OFFSET = MAX_DATAGRAM + MAX_PACKET,
	/* The longest READ that fits in the frame that asked for it. */
	MAX_INSTANT_READ = 256,
	BLOCK_LEN = MAX_REPLY,
	/* The degree of the polynomial in icrc.h, rounded up to a cache line. */
	FOLD_HISTORY = 320,
};

/* As much as the CRC tables take in one go. */
struct block {
	__u8 bytes[BLOCK_LEN];
} __attribute__((aligned(8)));

struct grh {
	__u32 words[GRH_LEN / 4];
};

/* What holds for every packet of a frame. */
struct envelope {
	/* 0 until someone asks. */
	__u64 arrived_at;
	struct gid source, dest;
	/* The slot of the application that delivered it, if local. */
	__u32 caller;
	/* Of the datagram. */
	__u32 length;
	/* The longest frame that the hook is sure to be able to answer with. */
	__u32 reply_room;
	/* Where the next packet of a bundle starts, and how many bytes are left there. */
	__u32 cursor, left;
	__u32 bundled;
	/* Only if congested: the VLAN ID above the MAC address. */
	__u64 sender;
	__u8 local;
	/* It has come through netfilter, past the hook that could have answered. */
	__u8 past_hook;
	__u8 ipv6;
	__u8 multicast;
	__u8 congested;
	/* The frame has waited for a lock in vain, and waits for no other. */
	__u8 lock_timed_out;
	__u8 in_process;
};

/* A packet's fields, in host order. Those that its opcode lacks are 0. */
struct headers {
	struct opcode op;
	__u64 address, operand, compare;
	__u32 dest_qpn, psn, key, length, immediate, srq, qkey, source_qpn, msn;
	/* Where in the datagram the packet and its payload are. */
	__u32 packet_at, packet_length, payload_at, payload_length;
	/* If not 0, the payload is not there, but at this offset of a train: see process.h. */
	__u32 train_at;
	/* So many more Middle packets come with this one. */
	__u32 followers;
	__u16 pkey;
	__u8 opcode, flags, ack_wanted, syndrome, flush_scope;
};

/* The QP that a frame is for. */
struct addressee {
	__u32 qpn, slot, generation, pd, path, notices;
	/* Read before the lock's barrier, so that what was retired is seen to be done. */
	__u32 retired;
	/* It came by the path that the QP has left, so the answer goes another way. */
	__u32 by_former_path;
	/* How the request's source port differs from that of the QP's first. */
	__u32 lane;
};

/* What the checks have learned, besides the record, for commit to act on. */
struct plan {
	/* Where in device memory the operation works, unless it needs the library. */
	__u64 target;
	/* The PD in which keys count. */
	__u32 pd;
	/* Earlier operations wait in the inbox, so this one must too. */
	__u8 behind;
	__u8 needs_library;
	/* The library's copy cannot fail, and nothing can look before it is done. */
	__u8 may_ack_early;
	__u8 claims_receive;
	__u8 invalidates;
	/* The library gets the record. */
	__u8 reported;
};

struct opened_inbox {
	__u64 fill;
	__u32 wake_reasons;
	__u32 open;
};

/* The last address that xr_addresses was found to hold. */
struct known_address {
	__u64 version;
	struct gid gid;
	struct address address;
};

struct packet {
	/* Set while a run uses the workspace. */
	__u32 claimed;
	__u32 unused;
	/* The frame from its IP header on. */
	__u8 datagram[LAST_OFFSET];
	__u8 quotient[FOLD_HISTORY + MAX_DATAGRAM + 256];
	struct block remainder;
	/* Never written. A hook clears padding with it. */
	__u8 zeros[1024];

	/* The frame's one reply, from its IP header on. */
	struct block reply;
	struct path reply_path;
	__u32 reply_length;
	/* The reply is a plain ACK, which any later reply makes needless. */
	__u32 reply_yields;
	/* The reply is a bundle, which later ones join. */
	__u32 replies_bundled;
	__u32 fence;

	struct known_address known;

	struct envelope envelope;
	struct opened_inbox inbox;
	struct headers h;
	struct addressee to;
	struct plan plan;
	struct record record;
	/* The responder as it will be if the packet is committed. */
	struct responder next;
};

MAP(xr_workspace, PERCPU_ARRAY, __u32, struct packet, 1);

/*
 * Returns this CPU's workspace, unless the run has interrupted one that is using it.
 * That happens on PREEMPT_RT, and to test runs before Linux 6.3.
 */
static __always_inline struct packet *claim_workspace(void)
{
	struct packet *p = element(&xr_workspace, 0);

	if (p && try_lock(&p->claimed))
		return p;
	COUNT(drop_lock_busy);
	return NULL;
}

/* No other CPU looks, so this needs no fence. */
static __always_inline void release_workspace(struct packet *p)
{
	barrier();
	WRITE_ONCE(p->claimed, 0);
}

/* Keeps the compiler from moving a bound check away from the register it bounds. */
#define AT_MOST(value, limit)                                                                      \
	({                                                                                         \
		__u64 bounded = (value);                                                           \
		barrier_var(bounded);                                                              \
		if (bounded > (limit))                                                             \
			bounded = (limit);                                                         \
		barrier_var(bounded);                                                              \
		bounded;                                                                           \
	})

/*
 * Compares as written. The compiler would prefer "!= 0", or to count up to the variable,
 * and the verifier of Linux 6.1 learns no bound from either.
 */
#define AT_LEAST(variable, constant)                                                               \
	({                                                                                         \
		barrier_var(variable);                                                             \
		(__s64)(variable) >= (constant);                                                   \
	})

static __always_inline bool lock(struct packet *p, __u32 *word)
{
	if (try_lock(word) || (!p->envelope.lock_timed_out && wait_for_lock(word)))
		return true;
	p->envelope.lock_timed_out = true;
	return false;
}

static __always_inline __u64 now(const struct device *device)
{
	return device->frozen_clock ?: bpf_ktime_get_ns();
}

static __always_inline __u64 arrival_time(struct packet *p)
{
	if (!p->envelope.arrived_at)
		p->envelope.arrived_at = bpf_ktime_get_ns();
	return p->envelope.arrived_at;
}

static __always_inline __u16 be16(const __u8 *at)
{
	return bpf_ntohs(*(const __u16 *)at);
}

static __always_inline __u32 be32(const __u8 *at)
{
	return bpf_ntohl(*(const __u32 *)at);
}

static __always_inline __u64 be64(const __u8 *at)
{
	return bpf_be64_to_cpu(*(const __u64 *)at);
}

static __always_inline __u8 *payload(struct packet *p)
{
	return p->datagram + AT_MOST(p->h.payload_at, LAST_OFFSET);
}

/* The payload of the packet and its followers. */
static __always_inline __u32 span_length(const struct headers *h)
{
	return h->payload_length * (1 + h->followers);
}

static __always_inline __u32 psn_add(__u32 psn, __u32 n)
{
	return (psn + n) & PSN_MASK;
}

/* The one's complement sum of an IPv4 header with no options. */
static __always_inline __u16 ipv4_sum(const __u8 *ip)
{
	const __u32 *words = (const __u32 *)ip;
	__u64 sum = (__u64)words[0] + words[1] + words[2] + words[3] + words[4];

	sum = (sum >> 16) + (sum & 0xffff);
	sum = (sum >> 16) + (sum & 0xffff);
	return sum + (sum >> 16);
}
