/* SPDX-License-Identifier: MIT */
/* Ordering between the responder on several CPUs and the library, on amd64 and arm64. */
#pragma once

#include <stdbool.h>

#include "maps.h"

#define READ_ONCE(x) (*(const volatile typeof(x) *)&(x))
#define WRITE_ONCE(x, value) (*(volatile typeof(x) *)&(x) = (value))

/*
 * Orders loads through pointer after the load of value, by making the address
 * depend on it. Linux 6.1 has no load-acquire instruction.
 */
#define LOAD_AFTER(value, pointer)                                                                 \
	({                                                                                         \
		__u64 zero = (value);                                                              \
		asm volatile("%0 &= 0; %1 += %0" : "+r"(zero), "+r"(pointer)::"memory");           \
	})

/* Set by the loader on CPUs that never reorder two stores. */
const volatile bool stores_are_ordered;

/* Only an atomic that returns a value is a full barrier. */
static __always_inline void full_barrier(__u32 *any)
{
	__sync_lock_test_and_set(any, 0);
}

static __always_inline void add_fully_ordered(__u32 *word, __u32 n)
{
	__u32 before = __sync_fetch_and_add(word, n);

	barrier_var(before);
}

static __always_inline void order_stores(__u32 *any)
{
	if (!stores_are_ordered)
		full_barrier(any);
}

/* Mapped arrays cannot hold a bpf_spin_lock. Success is a full barrier. */
static __always_inline bool try_lock(__u32 *word)
{
	return !__sync_val_compare_and_swap(word, 0, 1);
}

enum {
	LOCK_SPINS = 1 << 14
};

static long spin_once(__u32 spin, __u32 **word)
{
	/* The last turn takes nothing, so that stopping early always means success. */
	if (spin == LOCK_SPINS - 1 || READ_ONCE(**word))
		return 0;
	return try_lock(*word) ? 1 : 0;
}

/* The wait is bounded, because the application can write the word too. */
static __always_inline bool wait_for_lock(__u32 *word)
{
	return bpf_loop(LOCK_SPINS, spin_once, &word, 0) < LOCK_SPINS;
}

static __always_inline void unlock(__u32 *word)
{
	full_barrier(word);
}
