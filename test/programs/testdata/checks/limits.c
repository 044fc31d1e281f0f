/* Limits on threads and address space make calls fail, whenever they are reached. */
#include <grp.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include "checks.h"

enum {
	UNUSED_USER = 60003,
	AGENT_GROUP = 60100,
	CALLERS = 64,
};

static rlim_t set_limit(int resource, rlim_t value)
{
	struct rlimit limit;
	rlim_t before;

	REQUIRE(!getrlimit(resource, &limit));
	before = limit.rlim_cur;
	limit.rlim_cur = value;
	REQUIRE(!setrlimit(resource, &limit));
	return before;
}

/* Root has no limit on threads. */
static void become_user(void)
{
	REQUIRE(!setgroups(1, &(gid_t){AGENT_GROUP}) && !setuid(UNUSED_USER));
	REQUIRE(!prctl(PR_SET_DUMPABLE, 1));
}

static rlim_t address_space_in_use(void)
{
	FILE *file = fopen("/proc/self/statm", "r");
	long pages;

	REQUIRE(file && fscanf(file, "%ld", &pages) == 1 && !fclose(file));
	return pages * getpagesize();
}

CHECK(too_little_address_space)
{
	set_limit(RLIMIT_AS, 256 << 20);
	REQUIRE(!ibv_get_device_list(NULL) && errno == ENOMEM);
}

CHECK(too_few_threads)
{
	become_user();
	set_limit(RLIMIT_NPROC, 3);
	REQUIRE(!ibv_get_device_list(NULL) && errno == EAGAIN);
}

static struct end a, b;
static pthread_barrier_t stage;
static pthread_t callers[CALLERS];

/* Its garbage keeps the collector, and so the runtime's threads, busy. */
static void *call_at_limit(void *calls_early)
{
	struct ibv_port_attr port;

	if (calls_early)
		REQUIRE(!ibv_query_port(a.context, 1, &port));
	pthread_barrier_wait(&stage);
	pthread_barrier_wait(&stage);
	for (int i = 0; i < 20; i++) {
		struct ibv_cq *cq = ibv_create_cq(a.context, 4096, NULL, NULL, 0);

		REQUIRE(cq ? !ibv_destroy_cq(cq) : errno == ENOMEM);
	}
	return NULL;
}

static void start_callers(void)
{
	pthread_barrier_init(&stage, NULL, CALLERS + 1);
	for (int i = 0; i < CALLERS; i++)
		REQUIRE(!pthread_create(&callers[i], NULL, call_at_limit, i % 8 ? &stage : NULL));
	pthread_barrier_wait(&stage);
}

static void run_callers(void)
{
	pthread_barrier_wait(&stage);
	for (int i = 0; i < CALLERS; i++)
		REQUIRE(!pthread_join(callers[i], NULL));
}

CHECK(threads_run_out)
{
	int opened = 0;
	rlim_t before;

	become_user();
	open_ends(&a, &b);
	start_callers();
	before = set_limit(RLIMIT_NPROC, 1);
	while (ibv_open_device(a.context->device))
		REQUIRE(++opened < 16);
	REQUIRE(errno == EAGAIN);
	run_callers();
	verify_transfer(&a, b.mr);

	set_limit(RLIMIT_NPROC, before);
	a = open_end();
	reconnect_ends(&a, &b);
	verify_transfer(&a, b.mr);
}

CHECK(address_space_runs_out)
{
	struct ibv_device_attr device;
	struct ibv_cq *cq;
	int made = 0;
	rlim_t before;

	open_ends(&a, &b);
	REQUIRE(!ibv_query_device(a.context, &device));
	start_callers();
	before = set_limit(RLIMIT_AS, address_space_in_use());
	REQUIRE(cq = ibv_create_cq(a.context, 1, NULL, NULL, 0));
	while (ibv_create_cq(a.context, device.max_cqe, NULL, NULL, 0))
		REQUIRE(++made < 4);
	REQUIRE(errno == ENOMEM);
	REQUIRE(!ibv_open_device(a.context->device) && errno == ENOMEM);
	run_callers();
	verify_transfer(&a, b.mr);
	REQUIRE(!ibv_destroy_cq(cq));

	set_limit(RLIMIT_AS, before);
	a = open_end();
	reconnect_ends(&a, &b);
	verify_transfer(&a, b.mr);
}
