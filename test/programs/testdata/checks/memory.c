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
