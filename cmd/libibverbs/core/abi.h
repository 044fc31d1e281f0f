/* What the front library and the Go core both know. */
#pragma once

#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

/* The front does these for Go's runtime; see runtime.c. */
int xroce_core_sigaction(int number, const struct sigaction *action, struct sigaction *old);
int xroce_core_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *),
			      void *argument);
void *xroce_core_mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset);
void *xroce_core_malloc(size_t size);

/* These see that the runtime can have so many threads in all, and give 0 or EAGAIN. */
int xroce_core_reserve_threads(int total);
int reserve_threads(int total);

#define RAISE_THREADS "raise `ulimit -u`, `ulimit -v` or the cgroup's pids.max"

/* keep_for_good marks memory as no leak. LeakSanitizer cannot see Go's pointers to it. */
void __lsan_ignore_object(const void *memory) __attribute__((weak));

static inline void keep_for_good(const void *memory)
{
	if (__lsan_ignore_object)
		__lsan_ignore_object(memory);
}

/* A handle lies just before each object that a program is given. */
struct handle {
	/* The core's side of the object, pinned until it is destroyed. */
	void *object;
	/* Whatever the front keeps for it, freed with it. */
	void *extension;
	/* Which process made it; see epoch in the front. */
	uint32_t epoch;
	/* What the object's own handle field must hold, if it has one. */
	uint32_t number;
	/* How many events the program was given, and how many it is done with. */
	uint32_t events, acknowledged;
	/* How many of a CQ's had no completion behind them, and which thread took the last. */
	uint32_t empty_events;
	uintptr_t taker;
	/* Its context is closed, and the last acknowledgement frees it. */
	bool abandoned;
} __attribute__((aligned(16)));

/* Providers that are linked into a program read past a device to see if it is theirs. */
struct device {
	struct ibv_device public;
	void *provider_data[16];
	__be64 guid;
};

struct dm {
	struct ibv_dm public;
	char *bytes;
	size_t length;
};

/* FLUSH, as the ABI has had it since rdma-core 45, for programs built with newer headers. */
enum {
	WR_FLUSH = 14,
	WC_FLUSH = 8,
	QP_EX_WITH_FLUSH = 1 << 11,
	PLACEMENT_GLOBAL = 1,
	PLACEMENT_PERSISTENT = 2,
	SELECT_WHOLE_MR = 1,
};

union qp_storage {
	struct ibv_qp_ex ex;
	struct {
		char before[offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof(void *)];
		void (*wr_flush)(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, size_t length,
				 uint8_t placement, uint8_t selectivity);
	};
};

/* ibv_send_wr has no member for a FLUSH, so the front puts this in its wr union. */
typedef struct {
	uint64_t remote_addr, length;
	uint32_t rkey;
	uint8_t placement, selectivity;
} wr_flush;

/* Names for the members of unions, which cgo shows only as bytes. */
typedef __typeof__(((struct ibv_send_wr *)0)->wr.rdma) wr_rdma;
typedef __typeof__(((struct ibv_send_wr *)0)->wr.atomic) wr_atomic;
typedef __typeof__(((struct ibv_send_wr *)0)->wr.ud) wr_ud;
typedef __typeof__(((struct ibv_send_wr *)0)->bind_mw) wr_bind;

struct cm_id {
	struct rdma_cm_id public;
	struct ibv_sa_path_rec path;
	/* The rest is the front's. A synchronous ID has a channel of its own. */
	bool synchronous, makes_qps;
	/* For the QP of each request to a listener from rdma_create_ep. */
	struct ibv_qp_init_attr qp_attr;
};

/* Events that older headers lack. */
enum {
	CM_EVENT_ADDRINFO_RESOLVED = 16,
	CM_EVENT_ADDRINFO_ERROR,
	CM_EVENT_USER,
};

struct cm_event {
	struct rdma_cm_event public;
	uint8_t private_data[UINT8_MAX];
};
