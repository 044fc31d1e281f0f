/* rsockets: waiting, with other descriptors, other threads and signals. */
#include <dlfcn.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "rsockets.h"

/* Long enough that the main thread is usually asleep. Either order must pass. */
static void nap(void)
{
	usleep(20000);
}

static void *rwrite_later(void *fd)
{
	nap();
	REQUIRE_EQUAL(rwrite((intptr_t)fd, "x", 1), 1);
	return NULL;
}

static void *write_later(void *fd)
{
	nap();
	REQUIRE_EQUAL(write((intptr_t)fd, "x", 1), 1);
	return NULL;
}

static void *rclose_later(void *fd)
{
	nap();
	REQUIRE(!rclose((intptr_t)fd));
	return NULL;
}

CHECK(rsocket_poll_with_other_descriptors)
{
	struct pair p = open_pair();
	struct pollfd fds[3] = {{p.server, POLLIN}, {-1, POLLIN}, {-1, POLLIN}};
	int ends[2];
	char byte;

	REQUIRE(!pipe(ends));
	fds[2].fd = ends[0];
	REQUIRE_EQUAL(rpoll(fds, 3, 0), 0);
	REQUIRE_EQUAL(rpoll(fds, 3, 10), 0);
	start_thread(write_later, ends[1]);
	REQUIRE(rpoll(fds, 3, -1) == 1 && !fds[0].revents && fds[2].revents == POLLIN);
	REQUIRE(rwrite(p.client, "x", 1) == 1 && await_events(p.server, POLLIN));
	REQUIRE_EQUAL(rpoll(fds, 3, -1), 2);
	REQUIRE(read(ends[0], &byte, 1) == 1 && rread(p.server, &byte, 1) == 1);
	start_thread(rwrite_later, p.client);
	REQUIRE(rpoll(fds, 3, -1) == 1 && fds[0].revents == POLLIN && !fds[2].revents);

	start_thread(rclose_later, p.client);
	REQUIRE_ERROR(rread(p.client, &byte, 1), EBADF);
}

CHECK(rsocket_select)
{
	struct pair p = open_pair(), ended = open_pair();
	fd_set readable, writable, exceptional;
	int ends[2];

	REQUIRE(!pipe(ends) && !rclose(ended.client));
	FD_ZERO(&readable);
	FD_SET(p.server, &readable);
	FD_SET(ends[0], &readable);
	writable = readable;
	REQUIRE_EQUAL(rselect(FD_SETSIZE, &readable, &writable, NULL, NULL), 1);
	REQUIRE(FD_ISSET(p.server, &writable) && !FD_ISSET(p.server, &readable));
	REQUIRE(!FD_ISSET(ends[0], &writable) && !FD_ISSET(ends[0], &readable));
	REQUIRE_EQUAL(rselect(FD_SETSIZE, &writable, NULL, NULL, &(struct timeval){0, 5000}), 0);
	REQUIRE(!FD_ISSET(p.server, &writable));

	/* A hang-up is no exception, and must not end the wait. */
	FD_ZERO(&exceptional);
	FD_SET(ended.server, &exceptional);
	FD_SET(p.server, &readable);
	start_thread(rwrite_later, p.client);
	REQUIRE_EQUAL(rselect(FD_SETSIZE, &readable, NULL, &exceptional, NULL), 1);
	REQUIRE(FD_ISSET(p.server, &readable) && !FD_ISSET(ended.server, &exceptional));

	FD_SET(FD_SETSIZE - 1, &readable);
	REQUIRE_ERROR(rselect(FD_SETSIZE, &readable, NULL, NULL, NULL), EBADF);
}

CHECK(rsocket_epoll)
{
	/* Older releases of rdma-core have no declaration, and no symbol to link with. */
	__typeof__(&epoll_create1) create = dlsym(RTLD_DEFAULT, "repoll_create");
	__typeof__(&epoll_ctl) control = dlsym(RTLD_DEFAULT, "repoll_ctl");
	__typeof__(&epoll_wait) wait = dlsym(RTLD_DEFAULT, "repoll_wait");
	struct epoll_event wanted = {EPOLLIN, {.u64 = -1}}, got[4];
	int epoll = create(EPOLL_CLOEXEC), ends[2];
	struct pair p = open_pair();
	char byte;

	REQUIRE(!pipe(ends) && !control(epoll, EPOLL_CTL_ADD, p.server, &wanted));
	REQUIRE_ERROR(control(epoll, EPOLL_CTL_ADD, p.server, &wanted), EEXIST);
	REQUIRE_ERROR(control(epoll, EPOLL_CTL_DEL, p.client, NULL), ENOENT);
	REQUIRE(!control(epoll, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){EPOLLIN}));
	REQUIRE_EQUAL(wait(epoll, got, 4, 5), 0);
	start_thread(write_later, ends[1]);
	REQUIRE(wait(epoll, got, 4, -1) == 1 && !got[0].data.u64 && read(ends[0], &byte, 1));
	start_thread(rwrite_later, p.client);
	for (int level = 0; level < 2; level++)
		REQUIRE(wait(epoll, got, 4, -1) == 1 && !memcmp(got, &wanted, sizeof(wanted)));

	wanted.events = EPOLLIN | EPOLLET;
	REQUIRE(!control(epoll, EPOLL_CTL_MOD, p.server, &wanted) && wait(epoll, got, 4, 0) == 1);
	REQUIRE_EQUAL(wait(epoll, got, 4, 0), 0);
	REQUIRE(rwrite(p.client, "x", 1) == 1 && wait(epoll, got, 4, -1) == 1);

	wanted.events = EPOLLOUT | EPOLLONESHOT;
	REQUIRE(!control(epoll, EPOLL_CTL_MOD, p.server, &wanted) && wait(epoll, got, 4, 0) == 1);
	REQUIRE(rwrite(p.client, "x", 1) == 1 && wait(epoll, got, 4, 5) == 0);
	REQUIRE(!control(epoll, EPOLL_CTL_MOD, p.server, &wanted) && !rclose(p.server));
	REQUIRE(wait(epoll, got, 4, 0) == 0 && !rclose(epoll));
}

static void *send_stream(void *fd)
{
	for (size_t sent = 0, size = 1; sent < LONG_STREAM; size = size * 7 % 9973) {
		size_t part = size < LONG_STREAM - sent ? size : LONG_STREAM - sent;

		REQUIRE(await_events((intptr_t)fd, POLLOUT) & POLLOUT);
		REQUIRE_EQUAL(rwrite((intptr_t)fd, long_stream() + sent, part), part);
		sent += part;
	}
	REQUIRE(!rshutdown((intptr_t)fd, SHUT_WR));
	return NULL;
}

static void *receive_stream(void *fd)
{
	REQUIRE(await_events((intptr_t)fd, POLLIN) & POLLIN);
	require_stream((intptr_t)fd, LONG_STREAM);
	return NULL;
}

/* Every socket has a reader and a writer, and all share one CQ. */
CHECK(rsocket_threads)
{
	struct pair a = open_pair(), b = open_pair();
	int fds[] = {a.client, a.server, b.client, b.server};
	pthread_t threads[2 * COUNT(fds)];

	for (size_t i = 0; i < COUNT(threads); i++)
		threads[i] = start_thread(i % 2 ? send_stream : receive_stream, fds[i / 2]);
	for (size_t i = 0; i < COUNT(threads); i++)
		pthread_join(threads[i], NULL);
}

static volatile sig_atomic_t alarms;
static int answer_on = -1;

static void on_alarm(int number)
{
	if (++alarms == 5 && answer_on >= 0)
		REQUIRE_EQUAL(rwrite(answer_on, "x", 1), 1);
}

static void start_alarms(int flags)
{
	struct sigaction action = {.sa_handler = on_alarm, .sa_flags = flags};

	REQUIRE(!sigaction(SIGALRM, &action, NULL));
	REQUIRE(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 5000}, {0, 5000}}, NULL));
}

CHECK(rsocket_signals)
{
	struct listener l = listen_on(AF_INET);
	struct pair p = open_pair();
	struct timeval timeout = {PATIENCE_MS / 1000};
	ssize_t sent;
	char got[2];

	answer_on = p.client;
	start_alarms(SA_RESTART);
	REQUIRE_EQUAL(rread(p.server, got, 1), 1);
	/* These are never restarted. */
	REQUIRE_ERROR(rpoll(&(struct pollfd){p.server, POLLIN}, 1, -1), EINTR);
	REQUIRE_ERROR(rselect(0, NULL, NULL, NULL, NULL), EINTR);
	REQUIRE(!rsetsockopt(p.client, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)));
	REQUIRE_ERROR(rread(p.client, got, 1), EINTR);
	sent = rwrite(p.server, long_stream(), LONG_STREAM);
	REQUIRE(sent > 0 && sent < LONG_STREAM);
	REQUIRE(rwrite(p.client, "x", 1) == 1 && rrecv(p.server, got, 2, MSG_WAITALL) == 1);

	start_alarms(0);
	REQUIRE_ERROR(rread(p.server, got, 1), EINTR);
	REQUIRE_ERROR(raccept(l.fd, NULL, NULL), EINTR);
	REQUIRE(!rclose(p.server));
}

static void *read_for_ever(void *fd)
{
	char byte;

	FAIL("rread gave %zd", rread((intptr_t)fd, &byte, 1));
}

CHECK(rsocket_timeouts_and_cancellation)
{
	struct pair p = open_pair();
	struct timeval timeout = {0, 10000};
	pthread_t reader = start_thread(read_for_ever, p.server);
	void *result;
	char byte;

	nap();
	REQUIRE(!pthread_cancel(reader) && !pthread_join(reader, &result));
	REQUIRE(result == PTHREAD_CANCELED);
	start_thread(rwrite_later, p.client);
	REQUIRE_EQUAL(rread(p.server, &byte, 1), 1);

	REQUIRE(!rsetsockopt(p.server, SOL_SOCKET, SO_RCVTIMEO, &timeout, sizeof(timeout)));
	REQUIRE(!rsetsockopt(p.server, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof(timeout)));
	REQUIRE_ERROR(rread(p.server, &byte, 1), EAGAIN);
	while (rwrite(p.server, long_stream(), LONG_STREAM) > 0)
		;
	REQUIRE_EQUAL(errno, EAGAIN);
}

CHECK(rsocket_epoll_after_fork)
{
	__typeof__(&epoll_create1) create = dlsym(RTLD_DEFAULT, "repoll_create");
	__typeof__(&epoll_ctl) control = dlsym(RTLD_DEFAULT, "repoll_ctl");
	__typeof__(&epoll_wait) await = dlsym(RTLD_DEFAULT, "repoll_wait");
	struct epoll_event got = {EPOLLOUT};
	int epoll = create(0), ends[2], status;

	if (!fork())
		_exit(pipe(ends) || control(epoll, EPOLL_CTL_ADD, ends[1], &got) ||
		      await(epoll, &got, 1, -1) != 1);
	REQUIRE(wait(&status) > 0 && !status);
}
