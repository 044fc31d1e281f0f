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
