/* What the front library and the Go core both know of rsockets. */
#pragma once

#include <poll.h>
#include <stdint.h>
#include <sys/socket.h>

#define FOREVER INT64_MAX

/* A call that may block is made again and again, and this is what it keeps meanwhile. */
struct socket_call {
	/* The socket that it began on. Another thread may close that, and reuse the descriptor. */
	uint64_t serial;
	/* The bytes that it has moved. */
	size_t done;
	/* With EAGAIN: what to wait for, and for how many nanoseconds the whole call may. */
	struct pollfd awaited;
	int64_t patience;
};
