#include <sys/mman.h>
#include <xroce.h>

#include "checks.h"

static char *map(int protection, int flags, int fd)
{
	char *memory = mmap(NULL, SIZE, protection, flags, fd, 0);

	REQUIRE(memory != MAP_FAILED);
	return memory;
}

CHECK(any_memory)
{
	static char data[SIZE];
	char stack[SIZE], from_file[SIZE];
	FILE *file = tmpfile();
	struct end a, b;

	REQUIRE(file && !ftruncate(fileno(file), SIZE));
	char *kinds[] = {
		(char *)malloc(SIZE + 3) + 3,
		stack,
		data,
		map(PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1),
		map(PROT_READ | PROT_WRITE, MAP_PRIVATE, fileno(file)),
		map(PROT_READ | PROT_WRITE, MAP_SHARED, fileno(file)),
	};

	open_ends(&a, &b);
	for (size_t i = 0; i < sizeof(kinds) / sizeof(*kinds); i++) {
		struct ibv_mr *mr = ibv_reg_mr(b.pd, kinds[i], SIZE, ALL_ACCESS);

		REQUIRE(mr && mr->addr == kinds[i]);
		verify_transfer(&a, mr);
		REQUIRE(!ibv_dereg_mr(mr));
	}
	REQUIRE(pread(fileno(file), from_file, SIZE, 0) == SIZE &&
		!memcmp(from_file, a.bytes, SIZE));
}

CHECK(bad_memory)
{
	struct end a = open_end();
	char *read_only = map(PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1);

	REQUIRE(!ibv_reg_mr(a.pd, read_only, SIZE, ALL_ACCESS) && errno == EFAULT);
	REQUIRE(ibv_reg_mr(a.pd, read_only, SIZE, IBV_ACCESS_REMOTE_READ));
	REQUIRE(!ibv_reg_mr(a.pd, map(PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1), SIZE, 0) &&
		errno == EFAULT);
	REQUIRE(!ibv_reg_mr(a.pd, NULL, SIZE, 0) && errno == EFAULT);
	REQUIRE(!ibv_reg_mr(a.pd, a.bytes, SIZE_MAX, 0) && errno == EINVAL);
	REQUIRE(ibv_dealloc_pd(a.pd) == EBUSY);
}

static int prefetch(struct ibv_mr *mr, uint32_t length)
{
	struct ibv_sge sge = {(uintptr_t)mr->addr, length, mr->lkey};

	return ibv_advise_mr(mr->pd, IBV_ADVISE_MR_ADVICE_PREFETCH_WRITE, IBV_ADVISE_MR_FLAG_FLUSH,
			     &sge, 1);
}

CHECK(advice)
{
	char *memory = map(PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1);
	struct end a = open_end();
	unsigned char resident;
	struct ibv_mr *mr;

	REQUIRE(mr = ibv_reg_mr(a.pd, memory, SIZE, ALL_ACCESS | IBV_ACCESS_ON_DEMAND));
	REQUIRE(prefetch(a.mr, 1) == EINVAL && prefetch(mr, SIZE + 1) == EFAULT);
	REQUIRE(!mincore(memory, 1, &resident) && !(resident & 1));
	REQUIRE(!prefetch(mr, SIZE) && !mincore(memory, 1, &resident) && resident & 1);
}

/* The Go test also requires that XDP placed the data. */
CHECK(device_memory)
{
	struct ibv_mr *mr, *again;
	struct end a, b;

	open_ends(&a, &b);
	REQUIRE(mr = xroce_alloc_mr(b.pd, SIZE, ALL_ACCESS));
	REQUIRE(mr->length == SIZE && !memcmp(mr->addr, b.bytes, SIZE));
	REQUIRE(again = ibv_reg_mr(b.pd, mr->addr, SIZE, ALL_ACCESS));
	verify_transfer(&a, mr);
	verify_transfer(&a, again);
	REQUIRE(!ibv_dereg_mr(again) && !ibv_dereg_mr(mr));
	REQUIRE(!xroce_alloc_mr(b.pd, 1ULL << 50, ALL_ACCESS) && errno == ENOMEM);
}

static struct ibv_dm *alloc_dm(struct end *end, size_t length, uint32_t log_align)
{
	return ibv_alloc_dm(end->context, &(struct ibv_alloc_dm_attr){length, log_align});
}

CHECK(device_memory_by_copying)
{
	enum {
		ACCESS = ALL_ACCESS | IBV_ACCESS_ZERO_BASED,
		OFFSET = 64
	};
	struct ibv_device_attr_ex device;
	char copy[SIZE];
	struct ibv_dm *dm;
	struct ibv_mr *mr;
	struct end a, b;

	open_ends(&a, &b);
	REQUIRE(!ibv_query_device_ex(b.context, NULL, &device));
	REQUIRE(!alloc_dm(&b, device.max_dm_size + 1, 0) && errno == EINVAL);
	REQUIRE(!alloc_dm(&b, SIZE, 64) && errno == EINVAL);
	REQUIRE((dm = alloc_dm(&b, device.max_dm_size, 0)) && !ibv_free_dm(dm));

	REQUIRE(dm = alloc_dm(&b, OFFSET + SIZE, 13));
	REQUIRE(!ibv_reg_dm_mr(b.pd, dm, OFFSET, SIZE, ALL_ACCESS) && errno == EINVAL);
	REQUIRE(!ibv_reg_dm_mr(b.pd, dm, -1, SIZE, ACCESS) && errno == EINVAL);
	REQUIRE(!ibv_reg_dm_mr(a.pd, dm, OFFSET, SIZE, ACCESS) && errno == EINVAL);
	REQUIRE((mr = ibv_reg_dm_mr(b.pd, dm, OFFSET, SIZE, ACCESS)) && !mr->addr);

	memset(a.bytes, 'w', SIZE);
	post(&a, IBV_WR_RDMA_WRITE, mr, SIZE);
	REQUIRE(!await_completion(&a).status);
	REQUIRE(!ibv_memcpy_from_dm(copy, dm, OFFSET, SIZE) && !memcmp(copy, a.bytes, SIZE));
	REQUIRE(!ibv_memcpy_from_dm(copy, dm, 0, OFFSET) && !memcmp(copy, b.bytes, OFFSET));
	REQUIRE(!ibv_memcpy_to_dm(dm, OFFSET, "read", 4));
	post(&a, IBV_WR_RDMA_READ, mr, 4);
	REQUIRE(!await_completion(&a).status && !memcmp(a.bytes, "readw", 5));
	REQUIRE(ibv_memcpy_to_dm(dm, -4, copy, 8) == EFAULT);

	REQUIRE(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ACCESS));
	REQUIRE(ibv_free_dm(dm) == EBUSY && !ibv_dereg_mr(mr));
	dm->handle++;
	REQUIRE(ibv_free_dm(dm) == ENOENT);
	dm->handle--;
	REQUIRE(!ibv_free_dm(dm));
}

/* One key reaches whatever is mapped, then or later, and nothing else. */
CHECK(implicit_paging)
{
	enum {
		ACCESS = ALL_ACCESS | IBV_ACCESS_ON_DEMAND
	};
	struct ibv_mr *all, part;
	char stack[SIZE];
	struct end a, b;

	open_ends(&a, &b);
	REQUIRE(!ibv_reg_mr_iova(b.pd, NULL, SIZE_MAX, 1, ACCESS) && errno == EINVAL);
	REQUIRE(all = ibv_reg_mr(b.pd, NULL, SIZE_MAX, IBV_ACCESS_ON_DEMAND));
	REQUIRE(!ibv_rereg_mr(all, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ACCESS));
	REQUIRE(!all->addr && all->length == SIZE_MAX);
	part = *all;
	part.addr = stack;
	verify_transfer(&a, &part);
	part.addr = map(PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1);
	REQUIRE(!prefetch(&part, SIZE));
	verify_transfer(&a, &part);

	void *bad[] = {NULL, map(PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1), (void *)(1UL << 55),
		       (void *)-SIZE};

	for (size_t i = 0; i < 2 * COUNT(bad); i++) {
		part.addr = bad[i / 2];
		describe("at %p", part.addr);
		REQUIRE(prefetch(&part, SIZE) == EFAULT);
		post(&a, i % 2 ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE, &part, 8);
		REQUIRE_EQUAL(await_completion(&a).status, IBV_WC_REM_ACCESS_ERR);
		reconnect_ends(&a, &b);
	}
}

static long resident_kib(void)
{
	FILE *file = fopen("/proc/self/status", "r");
	char line[256];
	long kib = -1;

	while (fgets(line, sizeof(line), file))
		sscanf(line, "RssAnon: %ld", &kib);
	fclose(file);
	REQUIRE(kib > 0);
	return kib;
}

/* The test turns the collector off, so 8 bytes allocated in each round would show. */
CHECK(no_allocation)
{
	enum {
		WARM_UP = 20000,
		ROUNDS = 150000
	};
	struct end a, b;
	long before = 0;

	open_ends(&a, &b);
	for (int i = 0; i < WARM_UP + ROUNDS; i++) {
		if (i == WARM_UP)
			before = resident_kib();
		post_receive(&b);
		post(&a, IBV_WR_SEND, b.mr, 8);
		REQUIRE(!await_completion(&b).status && !await_completion(&a).status);
	}
	REQUIRE(resident_kib() - before < ROUNDS * 4 / 1024);
}
