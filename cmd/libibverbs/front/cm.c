/* librdmacm's IDs and events. */
#include "front.h"

static struct cm_id *private_of(struct rdma_cm_id *id)
{
	return (struct cm_id *)id;
}

struct rdma_event_channel *rdma_create_event_channel(void)
{
	struct rdma_event_channel *channel = NULL;

	return AS_POINTER(restore_headroom() ?: CALL(coreCreateEventChannel, &channel), channel);
}

void rdma_destroy_event_channel(struct rdma_event_channel *channel)
{
	as_code(DESTROY(coreDestroyEventChannel, channel));
}

struct ibv_context **rdma_get_devices(int *count)
{
	struct ibv_context **list = NULL;
	int found = 0, error = CALL(coreGetSharedContexts, &list, &found);

	if (count)
		*count = found;
	return AS_POINTER(error, list);
}

void rdma_free_devices(struct ibv_context **list)
{
	free(list);
}

/* Makes a request ready for the program, or else refuses it and returns false. */
static bool admit_request(struct rdma_cm_event *event)
{
	struct rdma_cm_id *id = event->id, *listener = event->listen_id;

	id->context = listener->context;
	if (!event->status && (!private_of(listener)->synchronous || !rdma_migrate_id(id, NULL)))
		return true;
	rdma_destroy_id(id);
	acknowledge(HANDLE(listener), 1);
	return false;
}

int rdma_get_cm_event(struct rdma_event_channel *channel, struct rdma_cm_event **out)
{
	struct cm_event *event = out ? malloc(sizeof(*event)) : NULL;
	int error;

	if (!event)
		return as_status(out ? ENOMEM : EINVAL);
	pthread_cleanup_push(free, event);
	do {
		*event = (struct cm_event){0};
		error = NEXT_EVENT(channel->fd, coreNextCMEvent, channel, event);
	} while (!error && event->public.listen_id && !admit_request(&event->public));
	pthread_cleanup_pop(error);
	if (!error)
		*out = &event->public;
	return as_status(error);
}

int rdma_ack_cm_event(struct rdma_cm_event *event)
{
	if (!event)
		return as_status(EINVAL);
	acknowledge(HANDLE(event->listen_id ?: event->id), 1);
	free(event);
	return 0;
}

static void drop_event(struct rdma_cm_id *id)
{
	if (id->event)
		rdma_ack_cm_event(id->event);
	id->event = NULL;
}

/* Whether to wait is decided first: once a call has begun, its event may destroy the ID. */
#define BEGIN(name, id, ...)                                                                       \
	({                                                                                         \
		bool waits = !CHECK(id) && private_of(id)->synchronous;                            \
		as_status(CALL_ON(name, id, ##__VA_ARGS__)) ?: waits ? await_outcome(id) : 0;      \
	})

int await_outcome(struct rdma_cm_id *id)
{
	drop_event(id);
	if (rdma_get_cm_event(id->channel, &id->event))
		return -1;
	if (id->event->status > 0)
		return as_status(ECONNREFUSED);
	return as_status(id->event->event == RDMA_CM_EVENT_DEVICE_REMOVAL ? ENODEV
									  : -id->event->status);
}

int create_id(struct rdma_event_channel *channel, struct rdma_cm_id **out, void *context,
	      enum rdma_port_space space, enum ibv_qp_type type)
{
	struct rdma_event_channel *used = channel ?: rdma_create_event_channel();
	struct rdma_cm_id *id = NULL;
	int error;

	if (!used)
		return -1;
	error = CREATE(coreCreateID, used, space, type, &id);
	if (!error) {
		id->context = context;
		private_of(id)->synchronous = !channel;
		*out = id;
	} else if (!channel) {
		rdma_destroy_event_channel(used);
	}
	return as_status(error);
}

int rdma_create_id(struct rdma_event_channel *channel, struct rdma_cm_id **id, void *context,
		   enum rdma_port_space space)
{
	bool datagram = space == RDMA_PS_UDP || space == RDMA_PS_IPOIB;

	return create_id(channel, id, context, space, datagram ? IBV_QPT_UD : IBV_QPT_RC);
}

int rdma_destroy_id(struct rdma_cm_id *id)
{
	if (as_code(CALL_ON(coreDestroyID, id)))
		return -1;
	end_lookup(id);
	drop_event(id);
	await_acknowledgements(HANDLE(id), HANDLE(id)->events);
	if (private_of(id)->synchronous)
		rdma_destroy_event_channel(id->channel);
	return as_status(DESTROY(coreForgetID, id));
}

int rdma_migrate_id(struct rdma_cm_id *id, struct rdma_event_channel *channel)
{
	struct rdma_event_channel *old, *used;
	bool was_synchronous;
	uint32_t given = 0;

	if (as_code(CHECK(id) ?: channel ? CHECK(channel) : 0))
		return -1;
	old = id->channel;
	was_synchronous = private_of(id)->synchronous;
	if (was_synchronous && !channel)
		return as_status(EINVAL);
	used = channel ?: rdma_create_event_channel();
	if (!used)
		return -1;
	drop_event(id);
	private_of(id)->synchronous = !channel;
	CALL(coreMigrateID, id, used, &given);
	if (was_synchronous)
		rdma_destroy_event_channel(old);
	await_acknowledgements(HANDLE(id), given);
	return 0;
}

int rdma_set_option(struct rdma_cm_id *id, int level, int option, void *value, size_t size)
{
	return as_status(value ? CALL_ON(coreSetOption, id, level, option, value, size) : EINVAL);
}

int rdma_bind_addr(struct rdma_cm_id *id, struct sockaddr *addr)
{
	return as_status(CALL_ON(coreBindAddress, id, addr));
}

int rdma_resolve_addr(struct rdma_cm_id *id, struct sockaddr *source, struct sockaddr *destination,
		      int milliseconds)
{
	return BEGIN(coreResolveAddress, id, source, destination, milliseconds);
}

int rdma_resolve_route(struct rdma_cm_id *id, int milliseconds)
{
	return BEGIN(coreResolveRoute, id);
}

int rdma_listen(struct rdma_cm_id *id, int backlog)
{
	return as_status(CALL_ON(coreListen, id, backlog));
}

int rdma_get_request(struct rdma_cm_id *listener, struct rdma_cm_id **out)
{
	struct cm_id *own = private_of(listener);
	struct ibv_qp_init_attr attr;
	struct rdma_cm_id *id;
	int error;

	if (as_code(CHECK(listener) ?: own->synchronous ? 0 : EINVAL) || await_outcome(listener))
		return -1;
	if (listener->event->event != RDMA_CM_EVENT_CONNECT_REQUEST)
		return as_status(EINVAL);
	id = listener->event->id;
	id->event = listener->event;
	listener->event = NULL;
	attr = own->qp_attr;
	if (own->makes_qps && rdma_create_qp(id, listener->pd, &attr)) {
		error = errno;
		rdma_destroy_id(id);
		return as_status(error);
	}
	*out = id;
	return 0;
}

int rdma_connect(struct rdma_cm_id *id, struct rdma_conn_param *params)
{
	return BEGIN(coreConnect, id, params);
}

int rdma_accept(struct rdma_cm_id *id, struct rdma_conn_param *params)
{
	if (!CHECK(id) && id->qp_type == IBV_QPT_UD) /* no event follows */
		return as_status(CALL(coreAccept, id, params));
	return BEGIN(coreAccept, id, params);
}

int rdma_reject(struct rdma_cm_id *id, const void *data, uint8_t length)
{
	return as_status(CALL_ON(coreReject, id, false, (void *)data, length));
}

int rdma_reject_ece(struct rdma_cm_id *id, const void *data, uint8_t length)
{
	return as_status(CALL_ON(coreReject, id, true, (void *)data, length));
}

int rdma_establish(struct rdma_cm_id *id)
{
	return as_status(CALL_ON(coreEstablish, id));
}

int rdma_notify(struct rdma_cm_id *id, enum ibv_event_type event)
{
	return as_status(event == IBV_EVENT_COMM_EST ? CALL_ON(coreNotifyID, id) : EINVAL);
}

int rdma_disconnect(struct rdma_cm_id *id)
{
	return BEGIN(coreDisconnect, id);
}

int rdma_init_qp_attr(struct rdma_cm_id *id, struct ibv_qp_attr *attr, int *mask)
{
	return as_status(CALL_ON(coreInitQPAttr, id, attr, mask));
}

int rdma_set_local_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	return as_status(ece && !ece->comp_mask ? CALL_ON(coreSetLocalECE, id, ece) : EINVAL);
}

int rdma_get_remote_ece(struct rdma_cm_id *id, struct ibv_ece *ece)
{
	return as_status(ece ? CALL_ON(coreGetRemoteECE, id, ece) : EINVAL);
}

int rdma_join_multicast(struct rdma_cm_id *id, struct sockaddr *group, void *context)
{
	return BEGIN(coreJoinMulticast, id, group, false, (uintptr_t)context);
}

int rdma_join_multicast_ex(struct rdma_cm_id *id, struct rdma_cm_join_mc_attr_ex *attr,
			   void *context)
{
	if (attr->comp_mask != (RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS) ||
	    attr->join_flags > RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER)
		return as_status(EINVAL);
	return BEGIN(coreJoinMulticast, id, attr->addr,
		     attr->join_flags == RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, (uintptr_t)context);
}

int rdma_leave_multicast(struct rdma_cm_id *id, struct sockaddr *group)
{
	return as_status(CALL_ON(coreLeaveMulticast, id, group));
}

/* The port is at the same place in both families. */
__be16 rdma_get_src_port(struct rdma_cm_id *id)
{
	return id->route.addr.src_sin.sin_port;
}

__be16 rdma_get_dst_port(struct rdma_cm_id *id)
{
	return id->route.addr.dst_sin.sin_port;
}
