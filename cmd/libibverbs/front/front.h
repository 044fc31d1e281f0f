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

/* A thread shares this with its signal handlers, and with no other thread. */
struct thread {
	/* The epoch in which the core met it, and in which it could last take faults. */
	uint32_t adopted;
	volatile uint32_t ready;
	volatile bool in_core, owned_by_core, expects_runtime;
	/* The program has asked for asynchronous cancellation. */
	bool cancels_anywhere;
	/* The signals that came during this call. */
	_Atomic uint64_t postponed;
	/* The faults that the program has blocked, and the kernel has not. */
	volatile uint64_t unblocked;
	/* Which kinds of the program's handlers have run since a call cleared this. */
	_Atomic uint8_t handled;
};

/* Those kinds: with SA_RESTART, and without. */
enum {
	RESTARTING = 1,
	INTERRUPTING = 2,
};

extern HIDDEN THREAD_LOCAL struct thread this_thread;

/* An entry remembers where one function of the core is. */
struct entry {
	const char *name;
	void *_Atomic function;
	_Atomic uint32_t epoch;
};

/* prepare_call readies the core, this thread and the entry, and gives 0 or an errno. */
HIDDEN int prepare_call(struct entry *entry);
HIDDEN void resume_signals(void);
HIDDEN int set_cancel_type(int type, int *old);

static inline int enter_core(struct entry *entry)
{
	if (this_thread.cancels_anywhere)
		set_cancel_type(PTHREAD_CANCEL_DEFERRED, NULL);
	this_thread.in_core = true;
	return this_thread.ready == epoch && entry->epoch == epoch ? 0 : prepare_call(entry);
}

static inline int leave_core(int result)
{
	this_thread.in_core = false;
	atomic_signal_fence(memory_order_seq_cst);
	if (atomic_load_explicit(&this_thread.postponed, memory_order_relaxed))
		resume_signals();
	if (this_thread.cancels_anywhere)
		set_cancel_type(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	return result;
}

/*
 * CALL calls the core, loading it if need be, and gives 0 or an errno. As with a
 * system call, the program's signal handlers run only once it is over.
 */
#define CALL(name, ...)                                                                            \
	({                                                                                         \
		static struct entry site = {#name, NULL, 0};                                       \
		leave_core(enter_core(&site) ?: ((__typeof__(&name))site.function)(__VA_ARGS__));  \
	})

/* CALL_ON is CALL for a function whose first argument is an object. */
#define CALL_ON(name, object, ...)                                                                 \
	(CHECK(object) ?: CHECK_NUMBER(object) ?: CALL(name, object, ##__VA_ARGS__))

/* CREATE is CALL_ON for a function that makes or enlarges an object. */
#define CREATE(name, object, ...) (restore_headroom() ?: CALL_ON(name, object, ##__VA_ARGS__))

/* restore_headroom gives 0, or ENOMEM while the core is short of address space. */
HIDDEN int restore_headroom(void);

/* CALL_DIRECT is CALL_ON for posting and polling, which on hardware bypass the kernel. */
#define CALL_DIRECT(name, object, ...) (CHECK(object) ?: CALL(name, object, ##__VA_ARGS__))

/* A context's handle is before its extended part. */
#define HANDLE(object)                                                                             \
	((struct handle *)((char *)(object) - _Generic((object),                                   \
				   struct ibv_context *: offsetof(struct verbs_context, context),  \
				   default: 0)) -                                                  \
	 1)

/* CHECK_OWN refuses an object that is missing, or belongs to the process that forked this one. */
#define CHECK_OWN(object) (!(object) ? EINVAL : HANDLE(object)->epoch != epoch ? EBADF : 0)

/* CHECK is CHECK_OWN, except that a child may use a context that it has inherited. */
#define CHECK(object)                                                                              \
	_Generic((object),                                                                         \
		struct ibv_context *: check_context((void *)(object)),                             \
		default: CHECK_OWN(object))

HIDDEN int check_context(struct ibv_context *context);

/* CHECK_NUMBER refuses an object whose handle field is wrong, as the kernel would. */
#define NUMBER_IN(type, object) struct type * : ((struct type *)(object))->handle
/* clang-format off */
#define CHECK_NUMBER(object)                                                                       \
	(_Generic((object), NUMBER_IN(ibv_pd, object), NUMBER_IN(ibv_mr, object),                  \
		  NUMBER_IN(ibv_mw, object), NUMBER_IN(ibv_cq, object), NUMBER_IN(ibv_qp, object), \
		  NUMBER_IN(ibv_srq, object), NUMBER_IN(ibv_ah, object), NUMBER_IN(ibv_dm, object), \
		  default: HANDLE(object)->number) == HANDLE(object)->number ? 0 : ENOENT)
/* clang-format on */

/* CHECK_PART is both checks, for an object that another is made with, and may be absent. */
#define CHECK_PART(object) (!(object) ? 0 : CHECK(object) ?: CHECK_NUMBER(object))

/* DESTROY is CALL_ON that then frees the object. */
#define DESTROY(name, object) (CALL_ON(name, object) ?: release(HANDLE(object)))

/* release waits until the object's events are acknowledged, frees it and returns 0. */
HIDDEN int release(struct handle *handle);
/* abandon is release that does not wait, but leaves the freeing to acknowledge. */
HIDDEN void abandon(struct handle *handle);
/* await_acknowledgements waits for those of the object's first so many events. */
HIDDEN void await_acknowledgements(struct handle *handle, uint32_t events);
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
HIDDEN void install_dm_ops(struct verbs_context *context);
HIDDEN void install_cq_ops(struct verbs_context *context);
HIDDEN void install_qp_ops(struct verbs_context *context);

/* add_builder gives a new QP the ibv_wr_* calls. */
HIDDEN int add_builder(struct ibv_qp *qp, const struct ibv_qp_cap *cap);

HIDDEN int create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		     enum rdma_port_space space, enum ibv_qp_type type);

/* await_outcome waits for a synchronous ID's next event, and leaves it in the ID. */
HIDDEN int await_outcome(struct rdma_cm_id *id);

/* end_lookup waits for any rdma_resolve_addrinfo of the ID, and drops its result. */
HIDDEN void end_lookup(struct rdma_cm_id *id);

/* NEXT is the C library's own version of a function that this library stands in for. */
#define NEXT(name)                                                                                 \
	({                                                                                         \
		static void *_Atomic next;                                                         \
		if (!next)                                                                         \
			next = dlsym(RTLD_NEXT, #name);                                            \
		(__typeof__(&name))next;                                                           \
	})
