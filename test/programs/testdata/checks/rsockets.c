/* rsockets: connections, bytes and options. */
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/wait.h>

#include "rsockets.h"

struct listener listen_on(int family)
{
	struct listener l = {rsocket(family, SOCK_STREAM, 0), {family}, sizeof(l.address)};

	if (family == AF_INET)
		((struct sockaddr_in *)&l.address)->sin_addr.s_addr = htonl(INADDR_LOOPBACK);
	else
		((struct sockaddr_in6 *)&l.address)->sin6_addr = in6addr_loopback;
	REQUIRE(l.fd >= 0 && !rbind(l.fd, (void *)&l.address, l.length) && !rlisten(l.fd, 1));
	REQUIRE(!rgetsockname(l.fd, (void *)&l.address, &l.length));
	return l;
}

int connect_to_listener(const struct listener *l)
{
	int fd = rsocket(l->address.ss_family, SOCK_STREAM, 0);

	REQUIRE(fd >= 0 && !rconnect(fd, (void *)&l->address, l->length));
	return fd;
}

struct pair open_pair(void)
{
	struct listener l = listen_on(AF_INET);
	struct pair p = {.client = connect_to_listener(&l)};

	p.server = raccept(l.fd, NULL, NULL);
	REQUIRE(p.server >= 0 && !rclose(l.fd));
	return p;
}

short await_events(int fd, short events)
{
	struct pollfd one = {fd, events};

	REQUIRE_EQUAL(rpoll(&one, 1, PATIENCE_MS), 1);
	return one.revents;
}

char *long_stream(void)
{
	static uint32_t words[LONG_STREAM / sizeof(uint32_t)];

	if (!words[1])
		for (size_t i = 0; i < COUNT(words); i++)
			words[i] = i * 0x9e3779b1;
	return (char *)words;
}

size_t fill(int fd)
{
	struct pollfd room = {fd, POLLOUT};
	size_t sent = 0;

	while (rpoll(&room, 1, 100)) {
		ssize_t n = rsend(fd, long_stream() + sent, LONG_STREAM - sent, MSG_DONTWAIT);

		REQUIRE(n > 0);
		sent += n;
	}
	return sent;
}

void require_stream(int fd, size_t length)
{
	char *got = malloc(length + 1);

	REQUIRE_EQUAL(rrecv(fd, got, length + 1, MSG_WAITALL), length);
	REQUIRE(!memcmp(got, long_stream(), length));
	REQUIRE_EQUAL(rread(fd, got, 1), 0);
	free(got);
}

int get_option(int fd, int level, int name)
{
	socklen_t length = sizeof(int);
	int value;

	REQUIRE(!rgetsockopt(fd, level, name, &value, &length) && length == sizeof(int));
	return value;
}

void set_option(int fd, int level, int name, int value)
{
	REQUIRE(!rsetsockopt(fd, level, name, &value, sizeof(value)));
}

pthread_t start_thread(void *(*run)(void *), intptr_t argument)
{
	pthread_t thread;

	long_stream();
	REQUIRE(!pthread_create(&thread, NULL, run, (void *)argument));
	return thread;
}

CHECK(rsocket_refusals)
{
	struct sockaddr_in6 other = {AF_INET6};
	char byte;
	int fd;

	REQUIRE_ERROR(rread(STDIN_FILENO, &byte, 1), EBADF);
	REQUIRE_ERROR(rsocket(AF_INET, SOCK_DGRAM, 0), ESOCKTNOSUPPORT);
	REQUIRE_ERROR(rsocket(AF_IB, SOCK_STREAM, 0), EAFNOSUPPORT);
	REQUIRE_ERROR(rsocket(AF_INET, SOCK_STREAM, IPPROTO_SCTP), EPROTONOSUPPORT);
	REQUIRE((fd = rsocket(AF_INET, SOCK_STREAM, IPPROTO_TCP)) >= 0);
	REQUIRE_ERROR(rread(fd, &byte, 1), ENOTCONN);
	REQUIRE_ERROR(rread(fd, NULL, 1), EFAULT);
	REQUIRE_ERROR(rreadv(fd, &(struct iovec){&byte, 1}, -1), EINVAL);
	REQUIRE_ERROR(rsend(fd, &byte, 1, MSG_OOB), EOPNOTSUPP);
	REQUIRE_ERROR(rshutdown(fd, SHUT_WR), ENOTCONN);
	REQUIRE_ERROR(raccept(fd, NULL, NULL), EINVAL);
	REQUIRE_ERROR(rbind(fd, (void *)&other, 2), EINVAL);
	REQUIRE_ERROR(rbind(fd, (void *)&other, sizeof(other)), EAFNOSUPPORT);
	REQUIRE(!rclose(fd));
	REQUIRE_ERROR(rclose(fd), EBADF);
	REQUIRE_ERROR(fcntl(fd, F_GETFD), EBADF);
}

static void require_same_address(int local, int remote, socklen_t want)
{
	struct sockaddr_storage ours = {0}, theirs = {0};
	socklen_t length = sizeof(ours);

	REQUIRE(!rgetsockname(local, (void *)&ours, &length) && length == want);
	REQUIRE(!rgetpeername(remote, (void *)&theirs, &length) && length == want);
	REQUIRE(!memcmp(&ours, &theirs, want));
}

CHECK(rsocket_addresses)
{
	struct sockaddr_in6 peer, any;
	struct listener l;
	socklen_t length;
	struct pair p;
	int both;

	for (int i = 0; i < 2; i++) {
		l = listen_on(i ? AF_INET : AF_INET6);
		p.client = connect_to_listener(&l);
		p.server = raccept(l.fd, NULL, NULL);
		require_same_address(p.client, p.server, l.length);
		require_same_address(p.server, p.client, l.length);
	}
	REQUIRE_ERROR(rbind(rsocket(AF_INET, SOCK_STREAM, 0), (void *)&l.address, l.length),
		      EADDRINUSE);

	/* One that is not bound listens on [::], and shows an IPv4 peer as mapped. */
	both = rsocket(AF_INET6, SOCK_STREAM, 0);
	length = sizeof(any);
	REQUIRE(!rlisten(both, 0) && !rgetsockname(both, (void *)&any, &length));
	((struct sockaddr_in *)&l.address)->sin_port = any.sin6_port;
	connect_to_listener(&l);
	REQUIRE(raccept(both, (void *)&peer, &length) >= 0 && peer.sin6_family == AF_INET6);
	REQUIRE(IN6_IS_ADDR_V4MAPPED(&peer.sin6_addr));
}

CHECK(rsocket_nonblocking_connect)
{
	struct listener l = listen_on(AF_INET), gone = listen_on(AF_INET);
	int fd = rsocket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0), accepted;
	char byte;

	REQUIRE(!rclose(gone.fd) && !rfcntl(l.fd, F_SETFL, O_NONBLOCK));
	REQUIRE_EQUAL(rfcntl(fd, F_GETFL), O_RDWR | O_NONBLOCK);
	REQUIRE_ERROR(raccept(l.fd, NULL, NULL), EAGAIN);
	REQUIRE_ERROR(rconnect(fd, (void *)&gone.address, gone.length), EINPROGRESS);
	REQUIRE_EQUAL(await_events(fd, POLLOUT), POLLOUT | POLLERR | POLLHUP);
	REQUIRE_EQUAL(get_option(fd, SOL_SOCKET, SO_ERROR), ECONNREFUSED);
	REQUIRE_EQUAL(get_option(fd, SOL_SOCKET, SO_ERROR), 0);

	REQUIRE_ERROR(rconnect(fd, (void *)&l.address, l.length), EINPROGRESS);
	REQUIRE_EQUAL(await_events(fd, POLLIN | POLLOUT), POLLOUT);
	REQUIRE(!rconnect(fd, (void *)&l.address, l.length));
	REQUIRE_ERROR(rconnect(fd, (void *)&l.address, l.length), EISCONN);
	REQUIRE_ERROR(rread(fd, &byte, 1), EAGAIN);
	REQUIRE_EQUAL(await_events(l.fd, POLLIN), POLLIN);
	REQUIRE((accepted = raccept(l.fd, NULL, NULL)) >= 0);
	REQUIRE_EQUAL(rfcntl(accepted, F_GETFL), O_RDWR);

	fd = rsocket(AF_INET, SOCK_STREAM, 0);
	REQUIRE_ERROR(rconnect(fd, (void *)&gone.address, gone.length), ECONNREFUSED);
	REQUIRE(!rconnect(fd, (void *)&l.address, l.length));
	/* A listener takes the connections that nobody has accepted with it. */
	REQUIRE(await_events(l.fd, POLLIN) && !rclose(l.fd));
	REQUIRE_ERROR(rread(fd, &byte, 1), ECONNRESET);
}

static void *send_in_vectors(void *fd)
{
	struct iovec parts[20] = {{0}};
	size_t used = 0;

	for (size_t i = 1; i < COUNT(parts); used += parts[i++].iov_len)
		parts[i] = (struct iovec){long_stream() + used,
					  i + 1 < COUNT(parts) ? 3 << i : LONG_STREAM - used};
	REQUIRE_EQUAL(rwritev((intptr_t)fd, parts, COUNT(parts)), LONG_STREAM);
	REQUIRE(!rclose((intptr_t)fd));
	return NULL;
}

CHECK(rsocket_flags_and_vectors)
{
	struct pair p = open_pair();
	char first[3], second[8];
	struct iovec in[] = {{first, 3}, {NULL, 0}, {second, 8}}, out[] = {{"ab", 2}, {"cdef", 4}};
	struct msghdr message = {.msg_iov = out, .msg_iovlen = COUNT(out)};
	pthread_t sender;

	REQUIRE_ERROR(rrecv(p.server, first, 1, MSG_DONTWAIT), EAGAIN);
	REQUIRE_EQUAL(rwrite(p.client, "", 0), 0);
	REQUIRE_EQUAL(rsendmsg(p.client, &message, MSG_NOSIGNAL), 6);
	message = (struct msghdr){.msg_iov = in, .msg_iovlen = COUNT(in), .msg_flags = -1};
	REQUIRE_EQUAL(rrecvmsg(p.server, &message, MSG_PEEK), 6);
	REQUIRE(!memcmp(first, "abc", 3) && !memcmp(second, "def", 3) && !message.msg_flags);
	REQUIRE_EQUAL(rrecvfrom(p.server, first, 1, 0, NULL, NULL), 1);
	REQUIRE_EQUAL(rreadv(p.server, in, COUNT(in)), 5);
	REQUIRE(!memcmp(first, "bcd", 3) && !memcmp(second, "ef", 2));

	sender = start_thread(send_in_vectors, p.client);
	require_stream(p.server, LONG_STREAM);
	pthread_join(sender, NULL);
}

CHECK(rsocket_shutdown_and_close)
{
	struct pair p = open_pair();
	size_t sent = fill(p.client);
	char byte;

	/* Neither waits for the peer to read, though it has no room left. */
	REQUIRE(!rshutdown(p.client, SHUT_WR));
	REQUIRE_ERROR(rwrite(p.client, "x", 1), EPIPE);
	REQUIRE_EQUAL(await_events(p.server, POLLRDHUP), POLLRDHUP);
	require_stream(p.server, sent);
	sent = fill(p.server);
	REQUIRE(!rclose(p.server));
	require_stream(p.client, sent);
	REQUIRE_EQUAL(await_events(p.client, POLLIN), POLLIN | POLLHUP);

	p = open_pair();
	REQUIRE(!rshutdown(p.server, SHUT_RD));
	REQUIRE_EQUAL(rread(p.server, &byte, 1), 0);
	REQUIRE(!rclose(p.client));
	REQUIRE_EQUAL(await_events(p.server, 0), POLLHUP);
	REQUIRE_ERROR(rwrite(p.server, "x", 1), ECONNRESET);

	p = open_pair();
	REQUIRE(!rsetsockopt(p.client, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
			     sizeof(struct linger)));
	REQUIRE(!rclose(p.client));
	REQUIRE_ERROR(rread(p.server, &byte, 1), ECONNRESET);
}

CHECK(rsocket_exit_delivers)
{
	struct listener l = listen_on(AF_INET);
	int status;

	set_option(l.fd, SOL_SOCKET, SO_RCVBUF, LONG_STREAM);
	for (int by_thread = 0; by_thread < 2; by_thread++) {
		if (!fork()) {
			int fd = rsocket(AF_INET, SOCK_STREAM, 0);

			set_option(fd, SOL_SOCKET, SO_SNDBUF, LONG_STREAM);
			REQUIRE(!rconnect(fd, (void *)&l.address, l.length));
			REQUIRE_EQUAL(rwrite(fd, long_stream(), LONG_STREAM), LONG_STREAM);
			if (by_thread)
				pthread_exit(NULL);
			exit(0);
		}
		REQUIRE(wait(&status) > 0 && !status);
		require_stream(raccept(l.fd, NULL, NULL), LONG_STREAM);
	}
}

CHECK(rsocket_killed_peer)
{
	struct listener l = listen_on(AF_INET);
	pid_t child = fork();
	char got[8];
	int fd;

	if (!child) {
		REQUIRE_ERROR(raccept(l.fd, NULL, NULL), EBADF);
		REQUIRE_EQUAL(rwrite(connect_to_listener(&l), "last", 4), 4);
		pause();
	}
	fd = raccept(l.fd, NULL, NULL);
	REQUIRE(await_events(fd, POLLIN) && !kill(child, SIGKILL));
	REQUIRE_EQUAL(await_events(fd, 0), POLLERR);
	REQUIRE_EQUAL(rrecv(fd, got, sizeof(got), MSG_WAITALL), 4);
	REQUIRE_ERROR(rread(fd, got, 1), ECONNRESET);
	REQUIRE_ERROR(rwrite(fd, got, 1), ECONNRESET);
	REQUIRE(!rclose(fd));
}

/* One poll serves them all, and they leave no descriptor behind. */
CHECK(rsocket_many_connections)
{
	struct listener l = listen_on(AF_INET);
	struct pollfd servers[100];
	int clients[COUNT(servers)], highest = 0, got;

	for (int round = 0; round < 2; round++) {
		for (size_t i = 0; i < COUNT(servers); i++) {
			clients[i] = connect_to_listener(&l);
			servers[i] = (struct pollfd){raccept(l.fd, NULL, NULL), POLLIN};
		}
		for (int i = 0; i < (int)COUNT(servers); i++) {
			REQUIRE_EQUAL(rwrite(clients[i], &i, sizeof(i)), sizeof(i));
			REQUIRE(rpoll(servers, COUNT(servers), -1) == 1 && servers[i].revents);
			REQUIRE(rread(servers[i].fd, &got, sizeof(got)) == sizeof(got) && got == i);
			REQUIRE(!rclose(clients[i]) && !rclose(servers[i].fd));
			servers[i].fd = -1;
		}
		REQUIRE(!round || clients[0] < highest);
		highest = clients[COUNT(clients) - 1];
	}
}

CHECK(rsocket_options)
{
	struct listener l = listen_on(AF_INET);
	struct tcp_info info;
	socklen_t length = sizeof(info);
	int client, server, value = 1;
	size_t sent;

	set_option(l.fd, SOL_SOCKET, SO_RCVBUF, 5000);
	set_option(l.fd, IPPROTO_TCP, TCP_NODELAY, 7);
	set_option(l.fd, SOL_RDMA, RDMA_RQSIZE, 1);
	set_option(l.fd, SOL_RDMA, RDMA_IOMAPSIZE, 1000);
	client = connect_to_listener(&l);
	server = raccept(l.fd, NULL, NULL);
	set_option(server, SOL_SOCKET, SO_RCVBUF, 1 << 20);
	REQUIRE_EQUAL(get_option(server, SOL_SOCKET, SO_RCVBUF), 10000);
	REQUIRE_EQUAL(get_option(server, IPPROTO_TCP, TCP_NODELAY), 1);
	REQUIRE_EQUAL(get_option(server, SOL_RDMA, RDMA_RQSIZE), 16);
	REQUIRE_EQUAL(get_option(server, SOL_RDMA, RDMA_IOMAPSIZE), 768);
	REQUIRE_EQUAL(get_option(server, SOL_SOCKET, SO_TYPE), SOCK_STREAM);
	REQUIRE(!rgetsockopt(server, IPPROTO_TCP, TCP_INFO, &info, &length));
	REQUIRE(length == sizeof(info) && info.tcpi_state == TCP_ESTABLISHED);
	REQUIRE_ERROR(rsetsockopt(server, SOL_RDMA, RDMA_SQSIZE, &value, sizeof(value)), EINVAL);
	REQUIRE_ERROR(rsetsockopt(server, IPPROTO_TCP, TCP_NODELAY, &value, 1), EINVAL);
	REQUIRE_ERROR(rsetsockopt(server, SOL_SOCKET, SO_MARK, &value, sizeof(value)), ENOPROTOOPT);
	REQUIRE_ERROR(rfcntl(server, F_DUPFD, 0), EOPNOTSUPP);

	sent = rsend(client, long_stream(), 5000, 0) + fill(client);
	REQUIRE(sent >= 5000 && sent <= 10000);
}

CHECK(rsocket_iomap)
{
	enum {
		HALF = LONG_STREAM / 2,
		OFFSET = 4096
	};
	struct listener l = listen_on(AF_INET);
	char *memory = calloc(1, LONG_STREAM), byte;
	int writer, owner;

	set_option(l.fd, SOL_RDMA, RDMA_IOMAPSIZE, 2);
	owner = connect_to_listener(&l);
	writer = raccept(l.fd, NULL, NULL);
	REQUIRE_EQUAL(riowrite(writer, "x", 1, OFFSET, 0), 0);
	REQUIRE_ERROR(riomap(owner, memory, HALF, PROT_EXEC, 0, 0), EINVAL);
	REQUIRE_EQUAL(riomap(owner, &byte, 1, PROT_NONE, 0, -1), (intptr_t)&byte);
	/* More often than the peer has credits. */
	for (int i = 0; i < 500; i++)
		REQUIRE(!riomap(owner, memory, 1, PROT_WRITE, 0, 0) && !riounmap(owner, memory, 1));
	REQUIRE_EQUAL(riomap(owner, memory, HALF, PROT_WRITE, 0, OFFSET), OFFSET);
	REQUIRE(riomap(owner, memory + HALF, HALF, PROT_WRITE, 0, OFFSET + HALF) > 0);
	REQUIRE_ERROR(riomap(owner, memory, 1, PROT_WRITE, 0, 0), ENOMEM);
	REQUIRE(rwrite(owner, "m", 1) == 1 && rread(writer, &byte, 1) == 1);

	REQUIRE_EQUAL(riowrite(writer, long_stream(), LONG_STREAM, OFFSET, 0), LONG_STREAM);
	REQUIRE(rwrite(writer, "w", 1) == 1 && rread(owner, &byte, 1) == 1);
	REQUIRE(!memcmp(memory, long_stream(), LONG_STREAM));

	REQUIRE_ERROR(riounmap(owner, memory, 1), EINVAL);
	REQUIRE(!riounmap(owner, memory + HALF, HALF) && !riounmap(owner, &byte, 1));
	REQUIRE(rwrite(owner, "u", 1) == 1 && rread(writer, &byte, 1) == 1);
	REQUIRE_EQUAL(riowrite(writer, "abc", 3, OFFSET + HALF - 1, 0), 1);
	REQUIRE(!rclose(writer) && !rclose(owner));
}
