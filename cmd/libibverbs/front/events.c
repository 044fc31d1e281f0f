/* Waiting for events, and for the program to be done with them. */
#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include "rswait.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t acknowledged = PTHREAD_COND_INITIALIZER;

static void reset_in_child(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	acknowledged = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, reset_in_child);
}

/* A plain read gives programs the EINTR, EAGAIN and cancellation that they expect. */
int await_event(int fd)
{
	uint64_t count;

	return read(fd, &count, sizeof(count)) < 0 ? errno : 0;
}

static bool has_acknowledged(const struct handle *handle, uint32_t events)
{
	return (int32_t)(events - handle->acknowledged) <= 0;
}

static void free_object(struct handle *handle)
{
	free(handle->extension);
	/* A late call on the object is then likely to be refused. */
	*(volatile uint32_t *)&handle->epoch = 0;
	free(handle);
}

void acknowledge(struct handle *handle, unsigned int events)
{
	pthread_mutex_lock(&lock);
	handle->acknowledged += events;
	if (handle->abandoned && has_acknowledged(handle, handle->events))
		free_object(handle);
	pthread_cond_broadcast(&acknowledged);
	pthread_mutex_unlock(&lock);
}

void abandon(struct handle *handle)
{
	pthread_mutex_lock(&lock);
	handle->abandoned = true;
	handle->epoch = 0;
	if (has_acknowledged(handle, handle->events))
		free_object(handle);
	pthread_mutex_unlock(&lock);
}

static void unlock(void *mutex)
{
	pthread_mutex_unlock(mutex);
}

void await_acknowledgements(struct handle *handle, uint32_t events)
{
	pthread_mutex_lock(&lock);
	pthread_cleanup_push(unlock, &lock);
	while (!has_acknowledged(handle, events))
		pthread_cond_wait(&acknowledged, &lock);
	pthread_cleanup_pop(true);
}

/*
 * Some programs acknowledge an event only if they find a completion behind it. A thread
 * that takes a CQ's events itself would then wait for ever for the empty ones.
 */
int release(struct handle *handle)
{
	uint32_t excused = handle->taker == pthread_self() ? handle->empty_events : 0;

	await_acknowledgements(handle, handle->events - excused);
	abandon(handle);
	return 0;
}

int ibv_get_async_event(struct ibv_context *context, struct ibv_async_event *event)
{
	return as_status(NEXT_EVENT(context->async_fd, coreNextAsyncEvent, context, event));
}

void ibv_ack_async_event(struct ibv_async_event *event)
{
	switch (event->event_type) {
	case IBV_EVENT_CQ_ERR:
		acknowledge(HANDLE(event->element.cq), 1);
		break;
	case IBV_EVENT_SRQ_LIMIT_REACHED:
		acknowledge(HANDLE(event->element.srq), 1);
		break;
	case IBV_EVENT_QP_FATAL ... IBV_EVENT_PATH_MIG_ERR:
	case IBV_EVENT_QP_LAST_WQE_REACHED:
		acknowledge(HANDLE(event->element.qp), 1);
		break;
	default:
		break;
	}
}

struct ibv_comp_channel *ibv_create_comp_channel(struct ibv_context *context)
{
	struct ibv_comp_channel *channel = NULL;

	return AS_POINTER(CREATE(coreCreateChannel, context, &channel), channel);
}

int ibv_destroy_comp_channel(struct ibv_comp_channel *channel)
{
	return as_code(DESTROY(coreDestroyChannel, channel));
}

/* The descriptor cannot be read, so this gives poll the EAGAIN and SA_RESTART of a read. */
static int await_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **found)
{
	struct wait wait = begin_wait(INTERRUPTING);
	struct pollfd sleep = {.events = POLLIN};
	int error;

	for (bool first = true;; first = false) {
		pthread_testcancel();
		if ((error = CALL(coreNextCQEvent, channel, first, found)) != EAGAIN)
			return error;
		if (first && fcntl(channel->fd, F_GETFL) & O_NONBLOCK)
			return EAGAIN;
		if (this_thread.handled & wait.ended_by)
			return EINTR;
		if ((error = CALL(coreBlockOnChannel, channel, first, &sleep.fd)))
			return error;
		if (sleep.fd < 0 || this_thread.handled & wait.ended_by)
			continue;
		if (poll(&sleep, 1, -1) < 0 && errno != EINTR)
			return errno;
	}
}

int ibv_get_cq_event(struct ibv_comp_channel *channel, struct ibv_cq **cq, void **cq_context)
{
	struct ibv_cq *found = NULL;

	if (as_code(CHECK(channel) ?: await_cq_event(channel, &found)))
		return -1;
	__atomic_store_n(&HANDLE(found)->taker, pthread_self(), __ATOMIC_RELAXED);
	*cq = found;
	*cq_context = found->cq_context;
	return 0;
}

void ibv_ack_cq_events(struct ibv_cq *cq, unsigned int events)
{
	acknowledge(HANDLE(cq), events);
}
