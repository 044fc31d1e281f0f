/* Sleeping on rsockets, with the signals and the cancellation of a system call. */
#include <sys/eventfd.h>
#include <time.h>

#include "rswait.h"

/*
 * A thread has a sleeper from its first wait on. The core may yet wake one whose thread
 * was cancelled, so its descriptor is never closed, and it goes to the next thread.
 */
struct sleeper {
	struct sleeper *next;
	/* The thread's own eventfd, and the one that the core last gave it to sleep on. */
	int waiter, channel;
	uint32_t epoch;
	struct pollfd *fds;
	nfds_t room;
};

static pthread_key_t own_sleeper;
/* The lock guards the spare sleepers, and is held with signals blocked. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct sleeper *spares;

/* Whether faults are blocked is for masks.c to say. */
#define BLOCKABLE (ALL_SIGNALS & ~MEMORY_FAULTS)

/* Returns the mask as it was. */
static signal_mask block_signals(void)
{
	return change_mask(SIG_BLOCK, BLOCKABLE);
}

static void restore_signals(signal_mask before)
{
	change_mask(SIG_UNBLOCK, BLOCKABLE & ~before);
}

static void retire(void *own)
{
	signal_mask before = block_signals();
	struct sleeper *sleeper = own;

	pthread_mutex_lock(&lock);
	sleeper->next = spares;
	spares = sleeper;
	pthread_mutex_unlock(&lock);
	restore_signals(before);
}

static void reset_in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void prepare_sleepers(void)
{
	pthread_key_create(&own_sleeper, retire);
	pthread_atfork(NULL, NULL, reset_in_child);
}

static struct sleeper *adopt_sleeper(void)
{
	signal_mask before = block_signals();
	struct sleeper *sleeper;

	pthread_mutex_lock(&lock);
	sleeper = spares;
	if (sleeper)
		spares = sleeper->next;
	pthread_mutex_unlock(&lock);
	sleeper = sleeper ?: calloc(1, sizeof(*sleeper));
	pthread_setspecific(own_sleeper, sleeper);
	restore_signals(before);
	return sleeper;
}

/* Sets errno if it fails. A forked child must not share its parent's waiter. */
static struct sleeper *ready_sleeper(void)
{
	struct sleeper *sleeper = pthread_getspecific(own_sleeper) ?: adopt_sleeper();

	if (sleeper && sleeper->epoch != epoch) {
		sleeper->waiter = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
		if (sleeper->waiter < 0)
			return NULL;
		sleeper->epoch = epoch;
	}
	return sleeper;
}

/* Lists the descriptors, then the waiter, and then the channel. */
static bool list_fds(struct sleeper *sleeper, const struct pollfd *fds, nfds_t count)
{
	if (count + 2 > sleeper->room) {
		struct pollfd *larger = reallocarray(sleeper->fds, count + 2, sizeof(*fds));

		if (!larger)
			return false;
		sleeper->fds = larger;
		sleeper->room = count + 2;
	}
	for (nfds_t i = 0; i < count; i++)
		sleeper->fds[i] = fds[i];
	sleeper->fds[count] = (struct pollfd){.fd = sleeper->waiter, .events = POLLIN};
	sleeper->fds[count + 1] = (struct pollfd){.fd = sleeper->channel, .events = POLLIN};
	return true;
}

int64_t time_left(struct wait *wait, int64_t patience)
{
	struct timespec clock;
	int64_t now;

	if (patience == FOREVER || !patience)
		return patience;
	clock_gettime(CLOCK_MONOTONIC, &clock);
	now = clock.tv_sec * SECOND + clock.tv_nsec;
	wait->start = wait->start ?: now;
	return now - wait->start < patience ? patience - (now - wait->start) : 0;
}

/* Signals are blocked from the last look at them until ppoll, so none slips between. */
static int sleep_on(struct sleeper *sleeper, struct wait *wait, const struct pollfd *fds,
		    nfds_t count, int64_t left)
{
	struct timespec timeout = {left / SECOND, left % SECOND};
	signal_mask before = block_signals();
	sigset_t during = {0};
	eventfd_t wakes;
	int error = 0;

	memcpy(&during, &before, sizeof(before));
	if (this_thread.handled & wait->ended_by)
		error = EINTR;
	else if (!list_fds(sleeper, fds, count) ||
		 ppoll(sleeper->fds, count + 2, left == FOREVER ? NULL : &timeout, &during) < 0)
		error = errno;
	else if (sleeper->fds[count].revents)
		eventfd_read(sleeper->waiter, &wakes);
	restore_signals(before);
	return error == EINTR ? 0 : error;
}

int await_any(struct wait *wait, const struct pollfd *fds, nfds_t count, int64_t patience)
{
	int64_t left = time_left(wait, patience);
	struct sleeper *sleeper;
	int error;

	if (!left)
		return EAGAIN;
	pthread_testcancel();
	if (this_thread.handled & wait->ended_by)
		return EINTR;
	sleeper = ready_sleeper();
	if (!sleeper)
		return errno;
	error = CALL(coreWatchSockets, (struct pollfd *)fds, count, sleeper->waiter,
		     &sleeper->channel);
	if (error != EAGAIN)
		return error;
	error = sleep_on(sleeper, wait, fds, count, time_left(wait, patience));
	CALL(coreEndSleep, sleeper->waiter);
	return error ?: this_thread.handled & wait->ended_by ? EINTR : 0;
}
