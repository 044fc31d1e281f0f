/* librdmacm. */
#include <arpa/inet.h>

#include "checks.h"

struct rdma_cm_event *next_event(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	REQUIRE(!rdma_get_cm_event(id->channel, &event));
	REQUIRE_EQUAL(event->event, type);
	return event;
}

static struct rdma_cm_id *new_id(void)
{
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *id;

	REQUIRE(channel && !rdma_create_id(channel, &id, NULL, RDMA_PS_TCP));
	return id;
}

struct rdma_cm_id *new_listener(void)
{
	struct sockaddr_in address = {AF_INET};
	struct rdma_cm_id *id = new_id();
	union ibv_gid gid;

	REQUIRE(!ibv_query_gid(rdma_get_devices(NULL)[0], 1, 0, &gid));
	memcpy(&address.sin_addr, gid.raw + 12, sizeof(address.sin_addr));
	REQUIRE(!rdma_bind_addr(id, (struct sockaddr *)&address) && !rdma_listen(id, 1));
	return id;
}

struct rdma_cm_id *new_client(struct rdma_cm_id *listener)
{
	struct rdma_cm_id *id = new_id();

	REQUIRE(!rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 10000));
	rdma_ack_cm_event(next_event(id, RDMA_CM_EVENT_ADDR_RESOLVED));
	REQUIRE(!rdma_resolve_route(id, 10000));
	rdma_ack_cm_event(next_event(id, RDMA_CM_EVENT_ROUTE_RESOLVED));
	return id;
}

static _Atomic bool migrated;

static void *migrate(void *id)
{
	REQUIRE(!rdma_migrate_id(id, rdma_create_event_channel()));
	migrated = true;
	return NULL;
}

CHECK(migration_awaits_acknowledgements)
{
	struct rdma_cm_id *id = new_id();
	struct rdma_cm_event *held;
	pthread_t thread;

	REQUIRE(!rdma_resolve_addr(id, NULL, rdma_get_local_addr(new_listener()), 10000));
	held = next_event(id, RDMA_CM_EVENT_ADDR_RESOLVED);
	REQUIRE(!pthread_create(&thread, NULL, migrate, id));
	usleep(100000);
	REQUIRE(!migrated && !rdma_ack_cm_event(held) && !pthread_join(thread, NULL));
}
