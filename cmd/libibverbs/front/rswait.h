/* How the calls of rsockets wait. The core never does. */
#pragma once

#include "signals.h"

enum {
	MICROSECOND = 1000,
	MILLISECOND = 1000 * MICROSECOND,
	SECOND = 1000 * MILLISECOND,
};

/* The epoch in which the process last made an rsocket or a repoll instance. */
extern HIDDEN _Atomic uint32_t socket_epoch;

/* SOCKET_CALL is CALL that does not load the core only to hear of a bad descriptor. */
#define SOCKET_CALL(name, ...) (socket_epoch == epoch ? CALL(name, __VA_ARGS__) : EBADF)

/* A wait lasts for a whole call, which may sleep many times. */
struct wait {
	/* The handlers that end it, as bits of this_thread.handled. */
	uint8_t ended_by;
	/* When it first had to sleep, in nanoseconds, or 0. */
	int64_t start;
};

/* begin_wait comes first in a call, so that no signal during the call is missed. */
static inline struct wait begin_wait(uint8_t ended_by)
{
	atomic_store_explicit(&this_thread.handled, 0, memory_order_relaxed);
	return (struct wait){.ended_by = ended_by};
}

/*
 * await_any gives 0 once one of the descriptors may be ready, or else EINTR, another
 * errno, or EAGAIN if the wait has lasted so many nanoseconds. It is a cancellation point.
 */
HIDDEN int await_any(struct wait *wait, const struct pollfd *fds, nfds_t count, int64_t patience);

/* time_left returns how much of its patience a wait has not used. */
HIDDEN int64_t time_left(struct wait *wait, int64_t patience);
