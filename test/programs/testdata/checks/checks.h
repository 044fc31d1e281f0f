/* Checks of what no stock program shows. Each runs in a process of its own. */
#pragma once

#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>
#include <infiniband/verbs.h>
#include <rdma/rdma_cma.h>

#define COUNT(array) (sizeof(array) / sizeof(*(array)))

#define FAIL(format, ...)                                                                          \
	(fprintf(stderr, "%s:%d: " format " (errno: %m) %s\n", __FILE__, __LINE__, __VA_ARGS__,    \
		 situation),                                                                       \
	 _exit(1))

#define REQUIRE(condition) ((condition) ? (void)0 : FAIL("%s", #condition))

#define REQUIRE_EQUAL(expression, want)                                                            \
	({                                                                                         \
		long actual = (expression);                                                        \
		if (actual != (want))                                                              \
			FAIL("%s is %ld, want %ld", #expression, actual, (long)(want));            \
	})

/* describe says which case of many is running, for the message of a failure. */
extern char situation[128];
#define describe(...) snprintf(situation, sizeof(situation), __VA_ARGS__)

#define CHECK(name)                                                                                \
	static void name(void);                                                                    \
	__attribute__((constructor)) static void add_##name(void)                                  \
	{                                                                                          \
		add_check(#name, name);                                                            \
	}                                                                                          \
	static void name(void)

enum {
	ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ |
		     IBV_ACCESS_REMOTE_ATOMIC,
	/* From rdma-core 45. */
	ACCESS_FLUSH_GLOBAL = 1 << 8,
	DEPTH = 128,
	SIZE = 20000,
};

/* An end is an RC QP in a context of its own, with a registered buffer. */
struct end {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_comp_channel *channel;
	struct ibv_cq_ex *cq_ex;
	struct ibv_cq *cq;
	struct ibv_qp *qp;
	struct ibv_mr *mr;
	char *bytes;
};

void add_check(const char *name, void (*run)(void));

/* Runs a function in a forked child, and returns its wait status. */
int status_of(void (*run)(void));

struct end open_end(void);
struct end end_in(struct ibv_context *context);
void connect_ends(struct end *a, struct end *b);
/* Resets both QPs first, as after an error. */
void reconnect_ends(struct end *a, struct end *b);
/* Opens and connects both. */
void open_ends(struct end *a, struct end *b);

/* post moves the first bytes of the end's buffer to or from the start of an MR. */
void post(struct end *end, enum ibv_wr_opcode opcode, const struct ibv_mr *remote, uint32_t length);
void post_receive(struct end *end);
struct ibv_wc await_completion(struct end *end);
/* Writes to an MR, reads it back, and checks both. */
void verify_transfer(struct end *end, const struct ibv_mr *remote);

/* Each ID has a channel of its own. The client has resolved its route to the listener. */
struct rdma_cm_id *new_listener(void);
struct rdma_cm_id *new_client(struct rdma_cm_id *listener);
struct rdma_cm_event *next_event(struct rdma_cm_id *id, enum rdma_cm_event_type type);
