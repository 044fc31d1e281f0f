/* The calls that wait for rsockets and other descriptors together. */
#include <limits.h>
#include <unistd.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <rdma/rsocket.h>

#include "rswait.h"

static int64_t from_milliseconds(int timeout)
{
	return timeout < 0 ? FOREVER : (int64_t)timeout * MILLISECOND;
}

static int poll_for(struct wait *wait, struct pollfd *fds, nfds_t count, int64_t patience)
{
	int ready = 0, error;

	if (count > INT_MAX || (count && !fds))
		return as_status(fds ? EINVAL : EFAULT);
	/* librspreload.so brings every select here, also in a process with no rsocket. */
	if (socket_epoch != epoch) {
		int64_t left = time_left(wait, patience);
		struct timespec timeout = {left / SECOND, left % SECOND};

		return ppoll(fds, count, left == FOREVER ? NULL : &timeout, NULL);
	}
	do
		error = CALL(corePollSockets, fds, count, &ready);
	while (!error && !ready && !(error = await_any(wait, fds, count, patience)));
	return error == EAGAIN ? 0 : as_status(error) ?: ready;
}

int rpoll(struct pollfd *fds, nfds_t count, int timeout)
{
	struct wait wait = begin_wait(RESTARTING | INTERRUPTING);

	return poll_for(&wait, fds, count, from_milliseconds(timeout));
}

/* For each of select's sets: what to ask poll for, and which answers count. */
static const struct {
	short asked, counted;
} set_events[] = {
	{POLLIN, POLLIN | POLLHUP | POLLERR},
	{POLLOUT, POLLOUT | POLLERR},
	{POLLPRI, POLLPRI},
};

enum {
	SETS = sizeof(set_events) / sizeof(*set_events)
};

static nfds_t sets_to_list(int limit, fd_set *sets[], struct pollfd *fds)
{
	nfds_t count = 0;

	for (int fd = 0; fd < limit; fd++) {
		short events = 0;

		for (int s = 0; s < SETS; s++)
			if (sets[s] && FD_ISSET(fd, sets[s]))
				events |= set_events[s].asked;
		if (events)
			fds[count++] = (struct pollfd){.fd = fd, .events = events};
	}
	return count;
}

static bool is_selected(const struct pollfd *fd, int set)
{
	return fd->events & set_events[set].asked && fd->revents & set_events[set].counted;
}

/* Gives how many bits the sets will have, or -1. Other events would never cease, and are dropped.
 */
static int count_selected(struct pollfd *fds, nfds_t count)
{
	int selected = 0;

	for (struct pollfd *fd = fds; fd < fds + count; fd++) {
		int before = selected;

		if (fd->revents & POLLNVAL)
			return as_status(EBADF);
		for (int s = 0; s < SETS; s++)
			selected += is_selected(fd, s);
		if (fd->revents && selected == before)
			fd->fd = ~fd->fd;
	}
	return selected;
}

static void list_to_sets(const struct pollfd *fds, nfds_t count, fd_set *sets[])
{
	for (const struct pollfd *fd = fds; fd < fds + count; fd++)
		for (int s = 0; s < SETS; s++)
			if (sets[s] && !is_selected(fd, s))
				FD_CLR(fd->fd < 0 ? ~fd->fd : fd->fd, sets[s]);
}

int rselect(int limit, fd_set *read, fd_set *write, fd_set *except, struct timeval *timeout)
{
	struct wait wait = begin_wait(RESTARTING | INTERRUPTING);
	fd_set *sets[SETS] = {read, write, except};
	struct pollfd fds[FD_SETSIZE];
	int64_t patience = FOREVER;
	nfds_t count;
	int ready;

	if (limit < 0 || (timeout && (timeout->tv_sec < 0 || timeout->tv_usec < 0)))
		return as_status(EINVAL);
	if (timeout && timeout->tv_sec < INT_MAX)
		patience = timeout->tv_sec * SECOND + timeout->tv_usec * MICROSECOND;
	count = sets_to_list(limit < FD_SETSIZE ? limit : FD_SETSIZE, sets, fds);
	do
		ready = poll_for(&wait, fds, count, patience);
	while (ready > 0 && !(ready = count_selected(fds, count)));
	if (ready >= 0)
		list_to_sets(fds, count, sets);
	return ready;
}

/* From rdma-core 65 on, librspreload.so brings every epoll instance here. */
int repoll_create(int flags)
{
	int fd = -1;

	if (!as_code(restore_headroom() ?: CALL(coreCreateEpoll, flags, &fd)))
		socket_epoch = epoch;
	return fd;
}

/* An instance from before a fork is only the kernel's. libc's calls would lead back here. */
int repoll_ctl(int epoll, int op, int fd, struct epoll_event *event)
{
	int error = SOCKET_CALL(coreControlEpoll, epoll, op, fd, event);

	return error == EBADF ? syscall(SYS_epoll_ctl, epoll, op, fd, event) : as_status(error);
}

int repoll_wait(int epoll, struct epoll_event *events, int room, int timeout)
{
	struct wait wait = begin_wait(RESTARTING | INTERRUPTING);
	struct pollfd instance = {.fd = epoll, .events = POLLIN};
	int64_t patience = from_milliseconds(timeout);
	int count = 0, error;

	do
		error = SOCKET_CALL(coreCollectEpoll, epoll, events, room, &count);
	while (!error && !count && !(error = await_any(&wait, &instance, 1, patience)));
	if (error == EBADF)
		return syscall(SYS_epoll_pwait, epoll, events, room, timeout, NULL, 0);
	return error == EAGAIN ? 0 : as_status(error) ?: count;
}
