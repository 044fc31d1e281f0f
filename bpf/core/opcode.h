/* SPDX-License-Identifier: MIT */
/* The opcode table. The loader fills it with the rows that Go sends by. */
#pragma once

#include <linux/types.h>

enum operation {
	OP_UNDEFINED,
	OP_SEND,
	OP_WRITE,
	OP_READ,
	OP_COMPARE_SWAP,
	OP_FETCH_ADD,
	OP_FLUSH,
	OP_ATOMIC_WRITE,
	OP_REQUEST_BUNDLE,
	/* The rest are for the requester. */
	OP_RESPONSE,
	OP_CNP,
	OP_SELECTIVE_ACK,
	OP_RESPONSE_BUNDLE,
	OP_OFFER,
};

/* Header offsets count from the BTH, so 0 means absent. */
struct opcode {
	__u8 operation;
	__u8 first;
	__u8 last;
	__u8 has_payload;
	/* What the QP's access flags must allow. */
	__u16 rights;
	__u8 xrceth;
	__u8 deth;
	__u8 feth;
	__u8 reth;
	__u8 atomiceth;
	__u8 aeth;
	__u8 atomicacketh;
	__u8 imm;
	__u8 ieth;
	__u8 payload;
} __attribute__((aligned(8)));

const volatile struct opcode opcodes[256];
