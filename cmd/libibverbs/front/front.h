/*
 * The front library is what programs load as libibverbs.so.1 and librdmacm.so.1.
 * It holds no Go, so a program can fork before its first call. It passes calls to
 * the core, and does itself only what must happen on a C stack: waiting for
 * events, and the conveniences that are made of other calls.
 */
#pragma once

#include <errno.h>
#include <stdatomic.h>

#include "libxroce-core.h"

/* The headers wrap these in macros. */
#undef ibv_query_port
#undef ibv_reg_mr
#undef ibv_reg_mr_iova

#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))
#define HIDDEN __attribute__((visibility("hidden")))

/* The epoch rises in each forked child, where the parent's core has no threads. */
extern HIDDEN uint32_t epoch;
/* The epoch in which this thread was made ready to call the core. */
extern HIDDEN THREAD_LOCAL uint32_t thread_epoch;

/* An entry remembers where one function of the core is. */
struct entry {
	const char *name;
	void *_Atomic function;
	_Atomic uint32_t epoch;
};

HIDDEN void *resolve_entry(struct entry *entry);

static inline void *find_entry(struct entry *entry)
{
	if (thread_epoch == epoch && entry->epoch == epoch)
		return entry->function;
	return resolve_entry(entry);
}

/* CALL calls the core, loading it if need be, and gives 0 or an errno. */
#define CALL(name, ...)                                                                            \
	({                                                                                         \
		static struct entry site = {#name, NULL, 0};                                       \
		__typeof__(&name) function = find_entry(&site);                                    \
		function ? function(__VA_ARGS__) : ELIBACC;                                        \
	})

/* CALL_ON is CALL for a function whose first argument is an object. */
#define CALL_ON(name, object, ...) (CHECK(object) ?: CALL(name, object, ##__VA_ARGS__))

/* A context's handle is before its extended part. */
#define HANDLE(object)                                                                             \
	((struct handle *)((char *)(object) - _Generic((object),                                   \
				   struct ibv_context *: offsetof(struct verbs_context, context),  \
				   default: 0)) -                                                  \
	 1)

/* CHECK refuses an object that is missing, or belongs to the process that forked this one. */
#define CHECK(object) (!(object) ? EINVAL : HANDLE(object)->epoch != epoch ? EBADF : 0)

/* DESTROY is CALL_ON that then frees the object. */
#define DESTROY(name, object) (CALL_ON(name, object) ?: release(HANDLE(object)))

/* release waits until the object's events are acknowledged, frees it and returns 0. */
HIDDEN int release(struct handle *handle);
HIDDEN void await_acknowledgements(struct handle *handle);
HIDDEN void acknowledge(struct handle *handle, unsigned int events);

/* NEXT_EVENT sleeps on fd until the call, which gives EAGAIN if it is early, has an event. */
#define NEXT_EVENT(fd, name, object, out)                                                          \
	({                                                                                         \
		int result = CHECK(object), descriptor = result ? -1 : (fd);                       \
		while (!result && !(result = await_event(descriptor)) &&                           \
		       (result = CALL(name, object, out)) == EAGAIN)                               \
			result = 0;                                                                \
		result;                                                                            \
	})

HIDDEN int await_event(int fd);

/* These turn 0 or an errno into the three ways in which the ABI reports failure. */
static inline int as_code(int error)
{
	if (error)
		errno = error;
	return error;
}

static inline int as_status(int error)
{
	return as_code(error) ? -1 : 0;
}

#define AS_POINTER(error, pointer) (as_code(error) ? NULL : (pointer))

/* What a new context starts as. Each file's install function adds its operations. */
HIDDEN void install_device_ops(struct verbs_context *context);
HIDDEN void install_memory_ops(struct verbs_context *context);
HIDDEN void install_cq_ops(struct verbs_context *context);
HIDDEN void install_qp_ops(struct verbs_context *context);

/* add_builder gives a new QP the ibv_wr_* calls. */
HIDDEN int add_builder(struct ibv_qp *qp, const struct ibv_qp_cap *cap);

HIDDEN void protect_from_signals(void);

HIDDEN int create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		     enum rdma_port_space space, enum ibv_qp_type type);

/* NEXT is the C library's own version of a function that this library stands in for. */
#define NEXT(name)                                                                                 \
	({                                                                                         \
		static void *_Atomic next;                                                         \
		if (!next)                                                                         \
			next = dlsym(RTLD_NEXT, #name);                                            \
		(__typeof__(&name))next;                                                           \
	})
