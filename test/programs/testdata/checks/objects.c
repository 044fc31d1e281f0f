/* The lives of objects, and how many there can be. */
#include <malloc.h>

#include "checks.h"

/* Its CQ has an event that is acknowledged late, and its channel is destroyed late. */
static void close_with_objects(void)
{
	struct ibv_cq *cq;
	struct end a, b;
	void *context;

	open_ends(&a, &b);
	for (int i = 0; i < 500; i++)
		REQUIRE(ibv_alloc_pd(a.context));
	REQUIRE(!ibv_req_notify_cq(a.cq, 0));
	post(&a, IBV_WR_RDMA_WRITE, b.mr, 8);
	REQUIRE(!ibv_get_cq_event(a.channel, &cq, &context));
	REQUIRE(!ibv_close_device(a.context) && !ibv_close_device(b.context));
	ibv_ack_cq_events(cq, 1);
	REQUIRE(!ibv_destroy_comp_channel(a.channel) && !ibv_destroy_comp_channel(b.channel));
	free(a.bytes);
	free(b.bytes);
}

CHECK(closing_frees_objects)
{
	size_t before;

	close_with_objects();
	before = mallinfo2().uordblks;
	for (int i = 0; i < 5; i++)
		close_with_objects();
	/* One round's objects take more than twice this. */
	REQUIRE(mallinfo2().uordblks < before + 50000);
}
