/* What the files that house the Go runtime share. */
#pragma once

#include <sched.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "front.h"

/* The kernel's own form of a signal set, which is all that a signal frame has room for. */
typedef uint64_t signal_mask;

#define SIGNAL_BIT(number) ((signal_mask)1 << ((number) - 1))

/* What a copy to or from registered memory may raise. */
#define MEMORY_FAULTS (SIGNAL_BIT(SIGSEGV) | SIGNAL_BIT(SIGBUS))

/* The C library needs its own two, for cancellation and setuid, on every thread. */
#define ALL_SIGNALS (~(SIGNAL_BIT(__SIGRTMIN) | SIGNAL_BIT(__SIGRTMIN + 1)))

/* See expect_runtime. Go unblocks it on every thread, and debuggers pass it in silence. */
#define RUNTIME_STARTED SIGPROF

/* Returns the mask as it was. */
static inline signal_mask change_mask(int how, signal_mask mask)
{
	signal_mask old = 0;

	syscall(SYS_rt_sigprocmask, how, &mask, &old, sizeof(mask));
	return old;
}

/* take_signals puts the front before the program's handlers, for good. */
HIDDEN void take_signals(void);

/* give_signal_stack sees that this thread has one. */
HIDDEN void give_signal_stack(void);

/* unblock_faults lets the core take faults, though the program may think them blocked. */
HIDDEN void unblock_faults(void);

/* reblock_faults undoes that until the next call, and returns those that it blocked. */
HIDDEN signal_mask reblock_faults(void);

/* expect_runtime precedes Go's first code on a thread, whose signals must all be blocked. */
HIDDEN void expect_runtime(void);

/* A heritage is what a new thread takes from the one that starts it. */
struct heritage {
	int timer_slack;
	bool has_cpus;
	cpu_set_t cpus;
};

/* assume_runtime_heritage gives this thread that of the core's threads, and returns its own. */
HIDDEN struct heritage assume_runtime_heritage(void);
HIDDEN void restore_heritage(const struct heritage *own);

/* check_address_space gives an errno, and says why, if the runtime could not start. */
HIDDEN int check_address_space(void);

/* hold_headroom keeps address space back for the runtime; see headroom.c. */
HIDDEN void hold_headroom(void);

/* make_room_for_stack gives some of it up, if that is what a new thread lacks. */
HIDDEN bool make_room_for_stack(void);
