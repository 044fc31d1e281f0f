/* SPDX-License-Identifier: MIT */
/* What the responder tells the library of one validated packet. The payload follows it. */
#pragma once

#include <linux/types.h>

/* What is left to do, before any reply. */
enum action {
	ACTION_NONE,
	/* Copy the payload to address, under key. */
	ACTION_WRITE,
	/* Copy the payload into the receive, at offset address. */
	ACTION_RECEIVE,
	/* Run the opcode's atomic, and keep the result in replay_slot. */
	ACTION_ATOMIC,
	/* Write span bytes at address back to their file. */
	ACTION_SYNC,
	/* Give the packet to the requester. */
	ACTION_RESPONSE,
};

enum reply {
	REPLY_NONE,
	/* An ACK or NAK with the record's syndrome. */
	REPLY_ACK,
	/* An ACK, and in operand the early packets that are kept. */
	REPLY_SELECTIVE,
	/* The result in replay_slot. */
	REPLY_ATOMIC,
	/* read_length bytes at address, under key. */
	REPLY_READ,
};

/* Why the responder has stopped. */
enum fault {
	FAULT_NONE,
	FAULT_OPCODE,
	FAULT_DISABLED,
	FAULT_LENGTH,
	FAULT_MISALIGNED,
	FAULT_TOO_MANY_READS,
	FAULT_SEND_TOO_LONG,
	FAULT_UNKNOWN_KEY,
	FAULT_RIGHTS,
	FAULT_RANGE,
	FAULT_BAD_RECEIVE,
	FAULT_BAD_INVALIDATE,
	FAULT_BAD_SRQ,
};

enum flag {
	/* Counted in responder.queued. */
	FLAG_QUEUED = 1 << 0,
	/* Counted in responder.reads_queued, if also queued. */
	FLAG_TAKES_READ_SLOT = 1 << 1,
	FLAG_DUPLICATE = 1 << 2,
	/* The receive in recv_queue and recv_slot is complete, or has failed. */
	FLAG_COMPLETES = 1 << 3,
	FLAG_SOLICITED = 1 << 4,
	FLAG_CONGESTED = 1 << 5,
	/* A struct in_train follows the record in place of the payload. */
	FLAG_IN_TRAIN = 1 << 6,
	/* The reply is left to the library, though nothing later waits for it. */
	FLAG_DEFERRED = 1 << 7,
};

struct record {
	__u64 arrived_at;
	__u64 address;
	/*
	 * An atomic's operand or result, the span of a sync, or what a selective ACK
	 * says. For a marked datagram, the VLAN and MAC address that it came from.
	 */
	__u64 operand;
	__u64 compare;

	__u32 qp;
	__u32 generation;
	/* Of the reply, or of a response. */
	__u32 psn;
	__u32 msn;
	__u32 key;
	__u32 key_generation;
	__u32 read_length;
	__u32 message_length;
	/* The immediate value, or the key that was invalidated. */
	__u32 immediate;
	__u32 source_qpn;
	__u32 recv_queue;
	__u32 recv_slot;
	__u32 payload_length;
	/* An answer takes the lane of its request. */
	__u8 lane;
	__u8 unused[3];

	__u8 opcode;
	__u8 action;
	__u8 reply;
	__u8 syndrome;
	__u8 fault;
	__u8 flags;
	__u8 notices;
	__u8 replay_slot;
};

/* Where a payload is in the train that the library has handed to the responder. */
struct in_train {
	__u32 at;
	__u32 length;
	/* The record also stands for so many packets after its own, which have the same length. */
	__u32 followers;
};
