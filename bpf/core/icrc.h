/* SPDX-License-Identifier: MIT */
/* The invariant CRC (IBA 7.8.1, RoCEv2 A17.3.3), with no carry-less multiply to lean on. */
#pragma once

#include "packet.h"

/* crc_tables[n][b] is the CRC of byte b followed by n zeros. The loader fills it. */
const volatile __u32 crc_tables[8][256];

/* The register after the eight 0xFF bytes that precede the IP header. */
#define ICRC_SEED 0xdebb20e3u

static __always_inline __u32 crc_word(__u32 word, int zeros)
{
	return (crc_tables[zeros + 3][word & 0xff] ^ crc_tables[zeros + 2][word >> 8 & 0xff]) ^
	       (crc_tables[zeros + 1][word >> 16 & 0xff] ^ crc_tables[zeros][word >> 24]);
}

/* Runs the CRC register over length bytes, a multiple of 4. */
static __always_inline __u32 crc_block(const struct block *block, __u32 length, __u32 crc)
{
	const __u32 *words = (const __u32 *)block->bytes;

	for (__u64 pairs = AT_MOST(length, BLOCK_LEN - 4) / 8; AT_LEAST(pairs, 1);
	     pairs--, words += 2)
		crc = crc_word(words[1], 0) ^ crc_word(words[0] ^ crc, 4);
	return length & 4 ? crc_word(words[0] ^ crc, 0) : crc;
}

/*
 * x^300 + x^155 + x^117 + x^89 + 1 is a multiple of the CRC polynomial, and so
 * is its eighth power, whose terms lie whole bytes apart. Dividing by that takes
 * four XORs a word and leaves a remainder of some 300 bytes with the same CRC.
 */
enum {
	FOLD_DEGREE = 300,
	FOLD_NEAREST = 145,
	FOLD_STEP = 32
};

static __always_inline __u64 fold_word(const __u8 *message, const __u8 *quotient, int at)
{
#define WORD(pointer) (*(const __u64 *)((pointer) + at))
	return WORD(message) ^ WORD(quotient - FOLD_DEGREE) ^ WORD(quotient - 211) ^
	       WORD(quotient - 183) ^ WORD(quotient - FOLD_NEAREST);
#undef WORD
}

static __always_inline void fold_step(__u8 *out, const __u8 *message, const __u8 *quotient)
{
#pragma unroll
	for (int at = 0; at < FOLD_STEP; at += 8)
		*(__u64 *)(out + at) = fold_word(message, quotient, at);
}

/* Divides the first steps * FOLD_STEP bytes of the datagram. */
STEP fold_quotient(struct packet *p, __u32 steps)
{
	const __u8 *message = p->datagram;
	__u8 *quotient = p->quotient + FOLD_HISTORY;

	for (__u64 n = AT_MOST(steps, MAX_DATAGRAM / FOLD_STEP); AT_LEAST(n, 1); n--) {
		fold_step(quotient, message, quotient);
		message += FOLD_STEP;
		quotient += FOLD_STEP;
	}
	return 0;
}

STEP fold_remainder(struct packet *p, __u32 divided)
{
	enum {
		LONGEST = FOLD_DEGREE + FOLD_STEP
	};
	__u64 from = AT_MOST(divided, MAX_DATAGRAM - FOLD_DEGREE);
	__u8 *quotient = p->quotient + FOLD_HISTORY + from;

	/* The quotient ends here. What follows is left from other packets. */
#pragma unroll
	for (int at = 0; at < LONGEST + FOLD_STEP - FOLD_NEAREST; at += 8)
		*(__u64 *)(quotient + at) = 0;
#pragma unroll
	for (int at = 0; at < LONGEST; at += FOLD_STEP)
		fold_step(p->remainder.bytes + at, p->datagram + from + at, quotient + at);
	return 0;
}

/* Divides the first length bytes of the datagram, and returns the remainder's length. */
STAGE fold(struct packet *p, __u32 length)
{
	NOT_NULL(p);

	__u32 steps = (length - FOLD_DEGREE) / FOLD_STEP;

	*(__u32 *)p->datagram ^= ICRC_SEED;
	fold_quotient(p, steps);
	fold_remainder(p, steps * FOLD_STEP);
	return length - steps * FOLD_STEP;
}

/* The header bytes that hold the fields which routers may change. */
struct variant_fields {
	__u64 ip, transport;
	__u32 ipv4_rest;
};

/* Sets those fields to ones. The masks are in little-endian order. */
static __always_inline struct variant_fields mask_variant(__u8 *ip, bool ipv6)
{
	__u64 *transport = (__u64 *)(ip + (ipv6 ? IPV6_LEN : IPV4_LEN) + 6);
	struct variant_fields old = {*(__u64 *)ip, *transport, *(__u32 *)(ip + 8)};

	*(__u64 *)ip |= ipv6 ? 0xff000000ffffff0f : 0xff00;
	*(__u32 *)(ip + 8) |= ipv6 ? 0 : 0xffff00ff;
	*transport |= 0x00ff00000000ffff;
	return old;
}

static __always_inline void unmask_variant(__u8 *ip, bool ipv6, struct variant_fields old)
{
	*(__u64 *)ip = old.ip;
	*(__u32 *)(ip + 8) = old.ipv4_rest;
	*(__u64 *)(ip + (ipv6 ? IPV6_LEN : IPV4_LEN) + 6) = old.transport;
}

static __always_inline bool icrc_matches(struct packet *p)
{
	__u64 length = AT_MOST(p->envelope.length - ICRC_LEN, MAX_DATAGRAM);
	__u32 claimed = *(__u32 *)(p->datagram + length);
	bool ipv6 = p->envelope.ipv6;
	struct variant_fields old = mask_variant(p->datagram, ipv6);
	const struct block *rest = (struct block *)p->datagram;
	__u32 crc = ICRC_SEED;

	if (length >= BLOCK_LEN) {
		length = fold(p, length);
		rest = &p->remainder;
		crc = 0;
	}
	crc = crc_block(rest, length, crc);
	unmask_variant(p->datagram, ipv6, old);
	return ~crc == claimed;
}

STEP check_icrc(struct packet *p)
{
	return icrc_matches(p) ? GO_ON : DROP(bad_icrc);
}

/* Appends the ICRC to the first length bytes of block. */
static __always_inline void append_icrc(struct block *block, __u32 length, bool ipv6)
{
	struct variant_fields old = mask_variant(block->bytes, ipv6);
	__u32 crc = crc_block(block, length, ICRC_SEED);

	unmask_variant(block->bytes, ipv6, old);
	*(__u32 *)(block->bytes + AT_MOST(length, BLOCK_LEN - ICRC_LEN)) = ~crc;
}
