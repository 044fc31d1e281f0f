/* The calls of recent releases whose events are the program's own: look-ups, and its messages. */
#include <netdb.h>

#include "front.h"

enum {
	FROM_SUBNET_MANAGER = 0x10
};

/* An ID has one from rdma_resolve_addrinfo until rdma_query_addrinfo takes its result. */
struct lookup {
	pthread_t thread;
	struct rdma_cm_id *id;
	char *node, *service;
	struct rdma_addrinfo *hints, *result;
	_Atomic bool finished;
};

int rdma_write_cm_event(struct rdma_cm_id *id, enum rdma_cm_event_type event, int status,
			uint64_t argument)
{
	if ((int)event != CM_EVENT_USER)
		return as_status(EINVAL);
	return as_status(CREATE(coreRaiseEvent, id, event, status, argument));
}

static int errno_of(int outcome)
{
	switch (outcome) {
	case 0:
		return 0;
	case EAI_AGAIN:
		return EAGAIN;
	case EAI_MEMORY:
		return ENOMEM;
	case EAI_NONAME:
	case EAI_NODATA:
	case EAI_SERVICE:
		return ENOENT;
	default:
		return EINVAL;
	}
}

static void *look_up(void *argument)
{
	struct lookup *lookup = argument;
	int error = rdma_getaddrinfo(lookup->node, lookup->service, lookup->hints, &lookup->result);
	int type = error ? CM_EVENT_ADDRINFO_ERROR : CM_EVENT_ADDRINFO_RESOLVED;

	lookup->finished = true;
	CALL(coreRaiseEvent, lookup->id, type, -errno_of(error), 0);
	return NULL;
}

static void free_lookup(struct lookup *lookup)
{
	rdma_freeaddrinfo(lookup->result);
	rdma_freeaddrinfo(lookup->hints);
	free(lookup->service);
	free(lookup->node);
	free(lookup);
}

void end_lookup(struct rdma_cm_id *id)
{
	struct lookup *lookup = HANDLE(id)->extension;

	if (!lookup)
		return;
	pthread_join(lookup->thread, NULL);
	free_lookup(lookup);
	HANDLE(id)->extension = NULL;
}

/* With no name to find, rdma_getaddrinfo makes a copy of the hints. */
static bool copy_question(struct lookup *lookup, const char *node, const char *service,
			  const struct rdma_addrinfo *hints)
{
	lookup->node = node ? strdup(node) : NULL;
	lookup->service = service ? strdup(service) : NULL;
	return (!node || lookup->node) && (!service || lookup->service) &&
	       (!hints || !rdma_getaddrinfo(NULL, NULL, hints, &lookup->hints));
}

static int start_lookup(struct rdma_cm_id *id, const char *node, const char *service,
			const struct rdma_addrinfo *hints)
{
	struct lookup *lookup = HANDLE(id)->extension;
	int error = ENOMEM;

	if (hints && hints->ai_flags & FROM_SUBNET_MANAGER)
		return EOPNOTSUPP; /* only InfiniBand has one */
	if (lookup && (!lookup->finished || lookup->result))
		return EBUSY;
	end_lookup(id);
	lookup = calloc(1, sizeof(*lookup));
	if (!lookup)
		return ENOMEM;
	lookup->id = id;
	HANDLE(id)->extension = lookup;
	if (copy_question(lookup, node, service, hints))
		error = pthread_create(&lookup->thread, NULL, look_up, lookup);
	if (error) {
		HANDLE(id)->extension = NULL;
		free_lookup(lookup);
	}
	return error;
}

int rdma_resolve_addrinfo(struct rdma_cm_id *id, const char *node, const char *service,
			  const struct rdma_addrinfo *hints)
{
	bool waits = !CHECK(id) && ((struct cm_id *)id)->synchronous;

	if (as_code(CHECK(id) ?: start_lookup(id, node, service, hints)))
		return -1;
	return waits ? await_outcome(id) : 0;
}

int rdma_query_addrinfo(struct rdma_cm_id *id, struct rdma_addrinfo **out)
{
	struct lookup *lookup;

	if (as_code(CHECK(id) ?: out ? 0 : EINVAL))
		return -1;
	lookup = HANDLE(id)->extension;
	if (!lookup || !lookup->finished || !lookup->result)
		return as_status(ENOENT);
	*out = lookup->result;
	lookup->result = NULL;
	end_lookup(id);
	return 0;
}
