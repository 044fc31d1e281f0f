/* Calls of later releases than the headers', found as NCCL finds them. */
#include <dlfcn.h>

#include "checks.h"

static void *find(const char *name, const char *version)
{
	void *function = dlvsym(RTLD_DEFAULT, name, version);

	REQUIRE(function);
	return function;
}

CHECK(port_speed)
{
	int (*query)(struct ibv_context *, uint32_t, uint64_t *) =
		find("ibv_query_port_speed", "IBVERBS_1.16");
	struct end a = open_end();
	uint64_t speed;

	REQUIRE(!query(a.context, 1, &speed) && speed == 100);
	REQUIRE(query(a.context, 2, &speed) == EINVAL);
}

CHECK(buffers)
{
	void *(*allocate)(struct ibv_pd *, size_t, void **) = find("ibv_alloc_buf", "IBVERBS_1.17");
	struct ibv_mr *(*register_part)(struct ibv_pd *, void *, void *, size_t, int) =
		find("ibv_reg_buf_mr", "IBVERBS_1.17");
	void (*release)(void *) = find("ibv_free_buf", "IBVERBS_1.17");
	struct ibv_mr *mr;
	struct end a, b;
	char *bytes;
	void *buf;

	open_ends(&a, &b);
	REQUIRE(bytes = allocate(b.pd, SIZE + 8, &buf));
	REQUIRE(!register_part(a.pd, buf, bytes, SIZE, ALL_ACCESS) && errno == EINVAL);
	REQUIRE(!register_part(b.pd, buf, bytes + 9, SIZE, ALL_ACCESS) && errno == EINVAL);
	REQUIRE(mr = register_part(b.pd, buf, bytes + 8, SIZE, ALL_ACCESS));
	verify_transfer(&a, mr);
	REQUIRE(!ibv_dereg_mr(mr));
	release(buf);
}

enum {
	ADDRINFO_RESOLVED = 16,
	ADDRINFO_ERROR,
	USER,
};

CHECK(own_events)
{
	int (*write_event)(struct rdma_cm_id *, int, int, uint64_t) =
		find("rdma_write_cm_event", "RDMACM_1.4");
	struct rdma_cm_id *id = new_listener();
	struct rdma_cm_event *event;

	REQUIRE(write_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0) == -1 && errno == EINVAL);
	REQUIRE(!write_event(id, USER, 7, UINT64_MAX - 1));
	event = next_event(id, USER);
	REQUIRE(event->id == id && event->status == 7);
	REQUIRE(!memcmp(&event->param, &(uint64_t){UINT64_MAX - 1}, sizeof(uint64_t)));
	REQUIRE(!strcmp(rdma_event_str(event->event), "RDMA_CM_EVENT_USER"));
	REQUIRE(!rdma_ack_cm_event(event) && !rdma_destroy_id(id));
}

CHECK(look_ups)
{
	int (*resolve)(struct rdma_cm_id *, const char *, const char *, struct rdma_addrinfo *) =
		find("rdma_resolve_addrinfo", "RDMACM_1.4");
	int (*query)(struct rdma_cm_id *, struct rdma_addrinfo **) =
		find("rdma_query_addrinfo", "RDMACM_1.4");
	struct rdma_addrinfo *info, hints = {RAI_NUMERICHOST};
	struct rdma_cm_id *id = new_listener(), *synchronous;

	REQUIRE(!resolve(id, "no address", "7", &hints));
	rdma_ack_cm_event(next_event(id, ADDRINFO_ERROR));
	REQUIRE(query(id, &info) == -1 && errno == ENOENT);

	REQUIRE(!resolve(id, "192.0.2.9", "7", &hints));
	REQUIRE(resolve(id, "192.0.2.9", "7", &hints) == -1 && errno == EBUSY);
	rdma_ack_cm_event(next_event(id, ADDRINFO_RESOLVED));
	REQUIRE(!query(id, &info));
	REQUIRE(((struct sockaddr_in *)info->ai_dst_addr)->sin_addr.s_addr == htobe32(0xc0000209));
	REQUIRE(!resolve(id, "192.0.2.9", "7", NULL) && !rdma_destroy_id(id));

	REQUIRE(!rdma_create_id(NULL, &synchronous, NULL, RDMA_PS_TCP));
	REQUIRE(resolve(synchronous, "no address", "7", &hints) == -1 && errno == ENOENT);
	REQUIRE(!resolve(synchronous, "192.0.2.9", "7", &hints) && !query(synchronous, &info));
}
