/* SPDX-License-Identifier: MIT */
/*
 * What the responder shares with one application. The application may write anything
 * here, so nothing read from these records may lead outside its own context.
 */
#pragma once

#include "counters.h"
#include "device.h"

/* The rights have the values of their libibverbs counterparts. */
enum access {
	ACCESS_LOCAL_WRITE = 1 << 0,
	ACCESS_REMOTE_WRITE = 1 << 1,
	ACCESS_REMOTE_READ = 1 << 2,
	ACCESS_REMOTE_ATOMIC = 1 << 3,
	/* The memory may be unmapped at any time, so copying to it can fail. */
	ACCESS_ON_DEMAND = 1 << 6,
	ACCESS_FLUSH_GLOBAL = 1 << 8,
	ACCESS_FLUSH_PERSISTENT = 1 << 9,

	ACCESS_LIVE = 1 << 16,
	ACCESS_DEVICE_MEMORY = 1 << 17,
	/* A type 2 window: it serves one QP, whose peer may invalidate it. */
	ACCESS_ONE_QP = 1 << 18,
};

/* A memory region or window. The library writes it; the responder only clears access. */
struct key {
	/* Written last. The rest holds still while ACCESS_LIVE is set. */
	__u32 access;
	__u32 key;
	__u32 generation;
	__u32 pd;
	/* For a window, the key of its region. */
	__u32 parent;
	__u32 qp;
	__u64 iova;
	__u64 length;
	/* Where the first byte is: in device memory, or else in the process. */
	__u64 base;
};

enum receive_kind {
	/* One buffer, which the responder checks by its key. */
	RECEIVE_SINGLE,
	/* Several buffers, which only the library knows. */
	RECEIVE_SCATTERED,
	/* Several buffers, one of which the library found fault with. */
	RECEIVE_INVALID,
};

/* A posted receive. Its size divides a page, so it never spans two. */
struct receive {
	__u64 address;
	__u32 length;
	__u32 key;
	/* The library's name for the work request. */
	__u32 slot;
	__u32 kind;
	__u64 unused;
};

/* A ring of receives in device memory: a QP's own, or an SRQ. */
struct recv_queue {
	/* The ring's address, plus the logarithm of its size. 0 if there is no queue. */
	__u64 ring;
	__u32 shared;
	__u32 pd;
	__u32 xrc_domain;
	/* While any QP uses the queue, the responder writes these two: it seldom reads posted. */
	__u32 claimed;
	__u32 known_posted;
	__u32 unused[9];

	__u32 posted;
	__u32 unused_after_posted[15];
};

/* The headers of the frames that a QP sends, which also say whom it hears. */
struct path {
	/* IP and UDP, with the lengths and the checksum 0. */
	__u8 network[48];
	__u8 link[18];
	__u8 tagged;
	__u8 loopback;
	/* The host's firewall drops what is sent this way. */
	_Bool blocked;
	__u8 unused[3];
} __attribute__((aligned(8)));

enum accepts {
	ACCEPTS_REQUESTS = 1 << 0,
	ACCEPTS_RESPONSES = 1 << 1,
};

enum routing {
	/* Which of the two paths is in use. */
	ROUTING_CURRENT = 1 << 0,
	/* The other holds an alternate path, and packets carry MigReq 0. */
	ROUTING_ALTERNATE = 1 << 1,
	/* The other is the one just left, which a peer uses until it hears of the move. */
	ROUTING_FORMER = 1 << 2,
};

/* What two xroce ends have agreed to add to the wire. A new format takes a new bit. */
enum extension {
	EXTENSION_SELECTIVE = 1 << 0,
	EXTENSION_BUNDLES = 1 << 1,
	/* Only in qp.offered: the library wants to hear of the peer's, even if it has none. */
	EXTENSION_OFFERS = 1 << 15,
};

/* Things of which the library wants to hear once, even if the responder does all the work. */
enum notice {
	NOTICE_FIRST_REQUEST = 1 << 0,
	NOTICE_PEER_REARMED = 1 << 1,
	NOTICE_PEER_MIGRATED = 1 << 2,
};

/* The responder writes this under the QP's lock; the library, only while the QP accepts nothing. */
struct responder {
	__u32 expected_psn;
	__u32 msn;
	/* Operations, and the READs and atomics among them, left to the library. */
	__u32 queued;
	__u32 reads_queued;

	/* The message under way, if operation is not OP_UNDEFINED. */
	__u64 address;
	__u32 key;
	__u32 remaining;
	__u32 received;
	__u8 operation;

	/* One NAK has answered the gap, so later packets draw none. */
	__u8 nak_sent;
	/* The newest queued operation already acknowledges any duplicate. */
	__u8 ack_queued;
	__u8 failed;

	struct receive receive;
	__u32 receive_queue;
	__u8 holds_receive;
	__u8 next_replay;
	/* The answers with data that the responder has sent itself. */
	__u16 fetches_answered;

	/* How often expected_psn has wrapped. */
	__u32 laps;
	/* Early packets may be kept for this many PSNs from expected_psn. */
	__u16 early_span;
	/* The low byte of the source port that the first request had. */
	__u8 first_port;
	/* The packets are kept by the responder in the process, and not by the kernel's. */
	__u8 early_in_process;
	/* The newest unbroken run of them: the PSN after it, and its length. */
	__u32 run_end;
	__u32 run_length;

	__u64 packets;
	__u64 bytes;
	__u64 congestion_reported_at;
};

/* The library's side of a QP, for people to look at. No check reads it. */
struct qp_report {
	__u8 exists;
	/* These three have the values of package verbs. */
	__u8 type;
	__u8 state;
	__u8 failed_status;
	__u8 failed_fault;
	/* What the requester is waiting out: RNR NAKs, or timeouts. */
	__u8 peer_not_ready;
	__u8 retries_used;
	/* Why it has had no progress: a maps.Stall. */
	__u8 stall;
	__u32 failed_key;
	__u32 next_psn;
	__u32 unacked_psn;
	__u32 window;
	__u64 round_trip_ns;
	/* In bits per second, or 0 if nothing paces the QP. */
	__u64 rate;
	__u64 packets;
	__u64 bytes;
	__u64 resends;
};

/* A QP's last failure. It outlasts the QP, for the agent to collect. No check reads it. */
struct qp_failure {
	/* In nanoseconds of Unix time, and written last. 0 if there has been none. */
	__u64 at;
	__u8 peer[16];
	__u32 peer_qpn;
	__u32 unacked_psn;
	/* The key of a fault, or the detail of a stall. */
	__u32 detail;
	__u8 type;
	__u8 status;
	__u8 fault;
	__u8 stall;
};

struct qp {
	/* The library writes these, accepts last. */
	__u32 accepts;
	__u32 generation;
	/* For an XRC target, its domain. */
	__u32 pd;
	__u32 access;
	__u32 peer_qpn;
	__u32 qkey;
	__u32 recv_queue;
	__u32 mtu;
	__u32 max_reads;
	__u32 routing;
	/* The responder clears each bit as it reports it. */
	__u32 notices;
	__u16 pkey;
	__u8 service;
	__u8 min_rnr_timer;
	/* The library's side of responder.queued and responder.reads_queued. */
	__u32 retired;
	__u32 reads_retired;
	/* The extensions that the QP uses, and any that its peer may start to use. */
	__u16 extensions;
	__u16 offered;
	/* Set once the library has had work with its payloads anyway: see steer.h. */
	__u32 takes_trains;
	struct path paths[2];

	/* Only the responder takes the lock. */
	__u32 lock;
	/* The library sets this to send every answer. The responder clears it at a duplicate. */
	__u32 library_answers;
	/* For people to look at: the PSN of the first request that came, plus 1. */
	__u32 first_psn;
	/* The library writes these two. The number goes with report.stall. */
	__u32 stall_detail;
	struct qp_failure failure;
	struct responder responder;

	/* The newest atomics. The responder sets the PSN, plus 1; the executor, the result. */
	__u32 replay_psns[MAX_READS];
	__u64 replay_results[MAX_READS];

	struct qp_report report;
};

_Static_assert(sizeof(struct qp) % 64 == 0, "QPs must not share cache lines");

/* Which inbox records wake the library. The responder clears the word as it wakes it. */
enum wake {
	/* Work that the application does not know of, and so would not poll for. */
	WAKE_ON_WORK = 1 << 0,
	WAKE_ON_ANY = 1 << 1,
};

/*
 * Positions count bytes and never wrap. An entry starts at its position modulo
 * INBOX_BYTES, and is never split. Each group of fields has a cache line.
 */
struct inbox {
	/* Only the responder uses these. The lock also guards the context's SRQs. */
	__u64 head;
	__u64 known_released;
	__u32 lock;
	/* The last value of collected that was seen, and since when. */
	__u32 known_collected;
	__u64 collected_at;
	__u32 unused_after_lock[8];

	/* Entries lie between start, which skips the ring's cold part, and published. */
	__u64 published;
	__u64 start;
	/* Counts the buffers that were given to the context's socket. */
	__u32 steered;
	/* Set if the hook has stopped waiting for those, until the library has discarded them. */
	__u32 abandoned;
	__u64 unused_after_start[5];

	/* The library has finished with all before released. */
	__u64 released;
	__u32 wake;
	/* Set if the library sends the ACK of each receive, ahead of the program's reply. */
	__u32 library_acks;
	/* How many of the steered buffers it has handled, and whether it wants more. */
	__u32 collected;
	__u32 takes_trains;
	__u32 unused_after_acks[10];

	__u8 ring[INBOX_BYTES + MAX_ENTRY];
};

/* Odd while a CPU handles a request, so that the library can wait it out. */
struct cpu_phase {
	__u64 count;
	__u64 unused[7];
};

/* The kernel's FUTEX_OWNER_DIED. */
enum liveness {
	OWNER_DIED = 1 << 30
};

struct context {
	/* The agent sets this to have the library show the responder what it sends. */
	__u32 capturing;
	/* A robust futex that the application may hold, and the kernel marks at its death. */
	__u32 liveness;
	__u32 unused[14];
	struct cpu_phase phases[MAX_CPUS];
	struct library_counters counters;
};
