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

#define REFUSES_WRONG_HANDLE(object, failure)                                                      \
	({                                                                                         \
		(object)->handle ^= 0xdeadbeef;                                                    \
		REQUIRE((errno = 0, failure) && errno == ENOENT);                                  \
		(object)->handle ^= 0xdeadbeef;                                                    \
	})

CHECK(wrong_handles)
{
	struct ibv_qp_init_attr attr = {.qp_type = IBV_QPT_RC};
	struct end a, b;

	open_ends(&a, &b);
	attr.send_cq = attr.recv_cq = b.cq;
	REFUSES_WRONG_HANDLE(b.mr, ibv_dereg_mr(b.mr));
	REFUSES_WRONG_HANDLE(b.qp, ibv_destroy_qp(b.qp));
	REFUSES_WRONG_HANDLE(b.cq, ibv_resize_cq(b.cq, 1000));
	REFUSES_WRONG_HANDLE(b.cq, !ibv_create_qp(b.pd, &attr));
	REFUSES_WRONG_HANDLE(b.pd, !ibv_reg_mr(b.pd, b.bytes, SIZE, 0));
	a.qp->handle++;
	a.cq->handle++;
	verify_transfer(&a, b.mr);
}

CHECK(bound_window_has_its_key)
{
	struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED};
	struct ibv_mr *mr, through;
	struct ibv_mw *mw;
	struct end a, b;

	open_ends(&a, &b);
	REQUIRE(mr = ibv_reg_mr(b.pd, b.bytes, SIZE, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND));
	REQUIRE(wr.bind_mw.mw = mw = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2));
	wr.bind_mw.rkey = ibv_inc_rkey(mw->rkey);
	wr.bind_mw.bind_info = (struct ibv_mw_bind_info){mr, (uintptr_t)b.bytes, SIZE, ALL_ACCESS};
	REQUIRE(!ibv_post_send(b.qp, &wr, &bad) && !await_completion(&b).status);
	REQUIRE_EQUAL(mw->rkey, wr.bind_mw.rkey);
	through = (struct ibv_mr){.addr = b.bytes, .rkey = mw->rkey};
	verify_transfer(&a, &through);
}

CHECK(parent_domains)
{
	struct ibv_parent_domain_init_attr attr = {0};
	struct ibv_pd *parent;
	struct ibv_mr *mr;
	struct end a, b;

	open_ends(&a, &b);
	attr.pd = b.pd;
	REQUIRE(attr.td = ibv_alloc_td(b.context, &(struct ibv_td_init_attr){0}));
	REQUIRE(parent = ibv_alloc_parent_domain(b.context, &attr));
	REQUIRE(mr = ibv_reg_mr(parent, b.bytes, SIZE, ALL_ACCESS));
	verify_transfer(&a, mr);
	REQUIRE(ibv_dealloc_pd(parent) == EBUSY && ibv_dealloc_td(attr.td) == EBUSY);
	REQUIRE(!ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, b.pd, NULL, 0, 0));
	REQUIRE(!ibv_dealloc_pd(parent) && !ibv_dealloc_td(attr.td));
	verify_transfer(&a, mr);
}

#define FILLS_UP(limit, create)                                                                    \
	({                                                                                         \
		int made = 0;                                                                      \
		describe(#limit);                                                                  \
		while (made <= device.limit && (create))                                           \
			made++;                                                                    \
		REQUIRE_EQUAL(made, device.limit);                                                 \
		REQUIRE(errno == ENOMEM);                                                          \
	})

CHECK(limits_are_real)
{
	struct ibv_context *context = ibv_open_device(ibv_get_device_list(NULL)[0]);
	struct ibv_qp_init_attr attr = {.qp_type = IBV_QPT_RC};
	struct ibv_pd *pd = ibv_alloc_pd(context);
	struct ibv_srq_init_attr deepest = {0};
	struct ibv_device_attr device;
	struct ibv_srq *srq;
	struct ibv_qp *qp;

	REQUIRE(pd && !ibv_query_device(context, &device));
	REQUIRE(attr.send_cq = attr.recv_cq =
			ibv_create_cq(context, device.max_cqe, NULL, NULL, 0));
	REQUIRE(!ibv_create_cq(context, device.max_cqe + 1, NULL, NULL, 0) && errno == EINVAL);
	attr.cap.max_send_wr = device.max_qp_wr + 1;
	REQUIRE(!ibv_create_qp(pd, &attr) && errno == EINVAL);
	attr.cap = (struct ibv_qp_cap){device.max_qp_wr, device.max_qp_wr, device.max_sge,
				       device.max_sge};
	REQUIRE((qp = ibv_create_qp(pd, &attr)) && !ibv_destroy_qp(qp));
	deepest.attr = (struct ibv_srq_attr){device.max_srq_wr, device.max_srq_sge};
	REQUIRE((srq = ibv_create_srq(pd, &deepest)) && !ibv_destroy_srq(srq));
	attr.cap = (struct ibv_qp_cap){1};
	FILLS_UP(max_mr, ibv_reg_mr(pd, &device, sizeof(device), 0));
	FILLS_UP(max_srq, ibv_create_srq(pd, &(struct ibv_srq_init_attr){0}));
	FILLS_UP(max_qp, ibv_create_qp(pd, &attr));
}
