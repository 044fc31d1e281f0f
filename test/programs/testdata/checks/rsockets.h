/* What the checks of rsockets share. Their ends are on one device. */
#pragma once

#include <fcntl.h>
#include <pthread.h>
#include <rdma/rsocket.h>

#include "checks.h"

#define REQUIRE_ERROR(call, want)                                                                  \
	({                                                                                         \
		REQUIRE_EQUAL(call, -1);                                                           \
		REQUIRE_EQUAL(errno, want);                                                        \
	})

enum {
	PATIENCE_MS = 20000,
	/* Several times what the two ends' buffers hold. */
	LONG_STREAM = 3 << 20,
};

struct listener {
	int fd;
	struct sockaddr_storage address;
	socklen_t length;
};

struct pair {
	int client, server;
};

/* Listens on the family's loopback address. */
struct listener listen_on(int family);
int connect_to_listener(const struct listener *listener);
struct pair open_pair(void);

/* Waits for one of the events, and returns all that rpoll reports. */
short await_events(int fd, short events);
/* Sends until there is no more room, and returns how much. */
size_t fill(int fd);

/* Returns LONG_STREAM bytes, the same in every process. */
char *long_stream(void);
/* Reads to the end, and requires that to be the first bytes of long_stream. */
void require_stream(int fd, size_t length);

int get_option(int fd, int level, int name);
void set_option(int fd, int level, int name, int value);
pthread_t start_thread(void *(*run)(void *), intptr_t argument);
