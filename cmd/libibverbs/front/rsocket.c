/* The calls of rsockets on one socket. */
#include <fcntl.h>
#include <stdarg.h>
#include <rdma/rsocket.h>

#include "rswait.h"

_Atomic uint32_t socket_epoch;

/* As with a socket, SA_RESTART counts only with no timeout, and before any bytes have moved. */
static int await_call(struct wait *wait, const struct socket_call *call)
{
	int error;

	if (call->done || call->patience != FOREVER)
		wait->ended_by |= RESTARTING;
	error = await_any(wait, &call->awaited, 1, call->patience);
	this_thread.handled &= wait->ended_by; /* the call has been restarted */
	return error;
}

/* BLOCKING makes a call until it has no more to wait for, and gives 0 or an errno. */
#define BLOCKING(flags, name, call, ...)                                                           \
	({                                                                                         \
		struct wait wait = begin_wait(INTERRUPTING);                                       \
		int outcome;                                                                       \
		do                                                                                 \
			outcome = SOCKET_CALL(name, call, __VA_ARGS__);                            \
		while (outcome == EAGAIN && !((flags) & MSG_DONTWAIT) &&                           \
		       !(outcome = await_call(&wait, call)));                                      \
		outcome;                                                                           \
	})

/* TRANSFER is BLOCKING for bytes. An error that follows some is left for the next call. */
#define TRANSFER(flags, name, ...)                                                                 \
	({                                                                                         \
		struct socket_call call = {0};                                                     \
		int error = BLOCKING(flags, name, &call, __VA_ARGS__);                             \
		call.done ? (ssize_t)call.done : as_status(error);                                 \
	})

/* librspreload.so offers every socket here, and takes a refused one to the kernel. */
int rsocket(int domain, int type, int protocol)
{
	int fd = -1;

	if (domain != AF_INET && domain != AF_INET6)
		return as_status(EAFNOSUPPORT);
	if ((type & ~(SOCK_NONBLOCK | SOCK_CLOEXEC)) != SOCK_STREAM)
		return as_status(ESOCKTNOSUPPORT);
	if (protocol && protocol != IPPROTO_TCP)
		return as_status(EPROTONOSUPPORT);
	if (!as_code(
		    restore_headroom()
			    ?: CALL(coreOpenSocket, domain == AF_INET6, type & SOCK_NONBLOCK, &fd)))
		socket_epoch = epoch;
	return fd;
}

int rbind(int fd, const struct sockaddr *address, socklen_t length)
{
	return as_status(SOCKET_CALL(coreBindSocket, fd, (struct sockaddr *)address, length));
}

int rlisten(int fd, int backlog)
{
	return as_status(SOCKET_CALL(coreListenOnSocket, fd, backlog));
}

int raccept(int fd, struct sockaddr *address, socklen_t *length)
{
	struct socket_call call = {0};
	int accepted = -1;

	if (address && !length)
		return as_status(EFAULT);
	if (!as_code(restore_headroom() ?: BLOCKING(0, coreAcceptSocket, &call, fd, &accepted)) &&
	    address)
		rgetpeername(accepted, address, length);
	return accepted;
}

int rconnect(int fd, const struct sockaddr *address, socklen_t length)
{
	struct socket_call call = {0};
	bool began = false;
	int error = restore_headroom()
			    ?: BLOCKING(0, coreConnectSocket, &call, fd, (void *)address, length,
					&began);

	if (error == EAGAIN)
		error = began ? EINPROGRESS : EALREADY;
	return as_status(error);
}

int rshutdown(int fd, int how)
{
	return as_status(SOCKET_CALL(coreShutDownSocket, fd, how));
}

/* Data would be lost if a signal or a cancellation cut this short. */
static int linger(struct wait *wait, const struct socket_call *call)
{
	int cancellable, error;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellable);
	error = await_any(wait, &call->awaited, 1, call->patience);
	pthread_setcancelstate(cancellable, NULL);
	return error == EAGAIN ? ETIMEDOUT : error;
}

int rclose(int fd)
{
	struct wait wait = begin_wait(0);
	struct socket_call call = {0};
	int error;

	do
		error = SOCKET_CALL(coreFinishSocket, &call, fd);
	while (error == EAGAIN && !(error = linger(&wait, &call)));
	/* An epoll instance is no socket to finish. */
	return as_status(SOCKET_CALL(coreCloseSocket, fd) ?: error == EBADF ? 0 : error);
}

/* Programs for TCP count on the kernel to deliver what they leave behind. */
__attribute__((destructor)) static void finish_sockets(void)
{
	struct wait wait = begin_wait(0);
	struct socket_call call = {0};

	while (SOCKET_CALL(coreFinishSockets, &call) == EAGAIN && !linger(&wait, &call))
		;
}

static ssize_t receive(int fd, const struct iovec *vectors, size_t count, int flags)
{
	return TRANSFER(flags, coreReceiveOnSocket, fd, (struct iovec *)vectors, count, flags);
}

ssize_t rrecv(int fd, void *buffer, size_t length, int flags)
{
	return receive(fd, &(struct iovec){buffer, length}, 1, flags);
}

ssize_t rread(int fd, void *buffer, size_t length)
{
	return rrecv(fd, buffer, length, 0);
}

ssize_t rreadv(int fd, const struct iovec *vectors, int count)
{
	return receive(fd, vectors, count, 0);
}

/* Unlike TCP, rdma-core gives the peer's address. */
ssize_t rrecvfrom(int fd, void *buffer, size_t length, int flags, struct sockaddr *address,
		  socklen_t *address_length)
{
	ssize_t received = rrecv(fd, buffer, length, flags);

	if (received >= 0 && address)
		rgetpeername(fd, address, address_length);
	return received;
}

ssize_t rrecvmsg(int fd, struct msghdr *message, int flags)
{
	ssize_t received = receive(fd, message->msg_iov, message->msg_iovlen, flags);

	if (received >= 0) {
		message->msg_namelen = 0;
		message->msg_controllen = 0;
		message->msg_flags = 0;
	}
	return received;
}

static ssize_t transmit(int fd, const struct iovec *vectors, size_t count, int flags)
{
	return TRANSFER(flags, coreSendOnSocket, fd, (struct iovec *)vectors, count, flags);
}

ssize_t rsend(int fd, const void *buffer, size_t length, int flags)
{
	return transmit(fd, &(struct iovec){(void *)buffer, length}, 1, flags);
}

ssize_t rwrite(int fd, const void *buffer, size_t length)
{
	return rsend(fd, buffer, length, 0);
}

ssize_t rwritev(int fd, const struct iovec *vectors, int count)
{
	return transmit(fd, vectors, count, 0);
}

/* As with TCP, the address is ignored. */
ssize_t rsendto(int fd, const void *buffer, size_t length, int flags,
		const struct sockaddr *address, socklen_t address_length)
{
	return rsend(fd, buffer, length, flags);
}

ssize_t rsendmsg(int fd, const struct msghdr *message, int flags)
{
	if (message->msg_control && message->msg_controllen)
		return as_status(EOPNOTSUPP);
	return transmit(fd, message->msg_iov, message->msg_iovlen, flags);
}

off_t riomap(int fd, void *buffer, size_t length, int protection, int flags, off_t offset)
{
	if (protection & ~PROT_WRITE)
		return as_status(EINVAL);
	if (offset == -1)
		offset = (uintptr_t)buffer;
	return as_status(SOCKET_CALL(coreMapForSocket, fd, buffer, length, offset, protection))
		       ?: offset;
}

int riounmap(int fd, void *buffer, size_t length)
{
	return as_status(SOCKET_CALL(coreUnmapForSocket, fd, buffer, length));
}

size_t riowrite(int fd, const void *buffer, size_t length, off_t offset, int flags)
{
	return TRANSFER(flags, coreWriteToMapping, fd, (void *)buffer, length, offset);
}

int rgetsockname(int fd, struct sockaddr *address, socklen_t *length)
{
	return as_status(SOCKET_CALL(coreSocketAddress, fd, false, address, length));
}

int rgetpeername(int fd, struct sockaddr *address, socklen_t *length)
{
	return as_status(SOCKET_CALL(coreSocketAddress, fd, true, address, length));
}

int rsetsockopt(int fd, int level, int name, const void *value, socklen_t length)
{
	return as_status(SOCKET_CALL(coreSetSocketOption, fd, level, name, (void *)value, length));
}

int rgetsockopt(int fd, int level, int name, void *value, socklen_t *length)
{
	return as_status(SOCKET_CALL(coreSocketOption, fd, level, name, value, length));
}

int rfcntl(int fd, int command, ...)
{
	int argument = 0, result = 0;
	va_list rest;

	va_start(rest, command);
	if (command == F_SETFL)
		argument = va_arg(rest, int);
	va_end(rest);
	return as_status(SOCKET_CALL(coreControlSocket, fd, command, argument, &result)) ?: result;
}
