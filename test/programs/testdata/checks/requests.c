#include <endian.h>
#include <fcntl.h>
#include <time.h>

#include "checks.h"

CHECK(work_request_builder)
{
	char first[] = "gathered ", second[] = "inline";
	struct ibv_values_ex before = {IBV_VALUES_MASK_RAW_CLOCK};
	struct ibv_qp_ex *qp;
	struct ibv_wc wc;
	struct end a, b;

	open_ends(&a, &b);
	REQUIRE(!ibv_query_rt_values_ex(b.context, &before));
	REQUIRE(qp = ibv_qp_to_qp_ex(a.qp));
	post_receive(&b);
	qp->wr_flags = IBV_SEND_SIGNALED;

	ibv_wr_start(qp);
	ibv_wr_send_imm(qp, 0);
	ibv_wr_abort(qp);

	ibv_wr_start(qp);
	for (int i = 0; i <= DEPTH; i++)
		ibv_wr_send_imm(qp, 0);
	REQUIRE(ibv_wr_complete(qp) == ENOMEM);

	ibv_wr_start(qp);
	qp->wr_id = 5;
	ibv_wr_send_imm(qp, htobe32(0x01020304));
	ibv_wr_set_inline_data_list(qp, 2, (struct ibv_data_buf[]){{first, 9}, {second, 7}});
	first[0] = 0;
	REQUIRE(!ibv_wr_complete(qp));

	while (ibv_start_poll(b.cq_ex, &(struct ibv_poll_cq_attr){0}) == ENOENT)
		;
	REQUIRE(b.cq_ex->wr_id == 77 && !b.cq_ex->status && ibv_wc_read_byte_len(b.cq_ex) == 16);
	REQUIRE(ibv_wc_read_imm_data(b.cq_ex) == htobe32(0x01020304));
	REQUIRE(ibv_wc_read_completion_ts(b.cq_ex) >=
		before.raw_clock.tv_sec * 1000000000ULL + before.raw_clock.tv_nsec);
	REQUIRE(ibv_next_poll(b.cq_ex) == ENOENT);
	ibv_end_poll(b.cq_ex);
	REQUIRE(!strcmp(b.bytes, "gathered inline"));
	wc = await_completion(&a);
	REQUIRE(wc.wr_id == 5 && !wc.status && wc.opcode == IBV_WC_SEND);

	/* A list that does not fit takes no room: the next is one shorter, and fits. */
	post(&a, IBV_WR_RDMA_WRITE, b.mr, 8);
	for (int length = DEPTH; length >= DEPTH - 1; length--) {
		ibv_wr_start(qp);
		for (int i = 0; i < length; i++)
			ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.bytes);
		REQUIRE(ibv_wr_complete(qp) == (length == DEPTH ? ENOMEM : 0));
	}
}

static void require_nothing_posted(struct end *a, struct end *b)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);

	REQUIRE(ibv_wr_complete(qp) == EINVAL);
	post(a, IBV_WR_RDMA_WRITE, b->mr, 8);
	REQUIRE_EQUAL(await_completion(a).wr_id, 0);
}

static struct ibv_qp_ex *start_list(struct end *a, struct end *b)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a->qp);

	ibv_wr_start(qp);
	qp->wr_id = 1;
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_rdma_write(qp, b->mr->rkey, (uintptr_t)b->bytes);
	return qp;
}

CHECK(builder_posts_all_or_nothing)
{
	struct ibv_qp_ex *qp;
	struct end a, b;

	open_ends(&a, &b);
	qp = start_list(&a, &b);
	ibv_wr_atomic_fetch_add(qp, b.mr->rkey, (uintptr_t)b.bytes, 1);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.bytes, 4);
	require_nothing_posted(&a, &b);

	ibv_wr_set_sge(start_list(&a, &b), a.mr->lkey, (uintptr_t)a.bytes, 8);
	ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.bytes);
	ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.bytes, UINT32_MAX);
	require_nothing_posted(&a, &b);

	ibv_wr_bind_mw(start_list(&a, &b), NULL, 0, &(struct ibv_mw_bind_info){0});
	require_nothing_posted(&a, &b);

	/* The core takes a list in batches, and this fault is past the first. */
	start_list(&a, &b);
	for (int i = 0; i < DEPTH - 2; i++)
		ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.bytes);
	ibv_wr_atomic_fetch_add(qp, b.mr->rkey, (uintptr_t)b.bytes, 1);
	require_nothing_posted(&a, &b);
}

/* Headers from rdma-core 45 on have wr_flush after wr_atomic_write. */
CHECK(atomic_write_and_flush)
{
	enum {
		WC_FLUSH = 8,
		GLOBAL = 1
	};
	void (*flush)(struct ibv_qp_ex *, uint32_t, uint64_t, size_t, uint8_t, uint8_t);
	uint64_t word = 0x1122334455667788;
	struct ibv_qp_ex *qp;
	struct ibv_wc wc;
	struct end a, b;

	open_ends(&a, &b);
	qp = ibv_qp_to_qp_ex(a.qp);
	memcpy(&flush, (char *)qp + offsetof(struct ibv_qp_ex, wr_atomic_write) + sizeof(flush),
	       sizeof(flush));
	qp->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_start(qp);
	ibv_wr_atomic_write(qp, b.mr->rkey, (uintptr_t)b.bytes, &word);
	flush(qp, b.mr->rkey, (uintptr_t)b.bytes, 8, GLOBAL, 0);
	REQUIRE(!ibv_wr_complete(qp));
	wc = await_completion(&a);
	REQUIRE(!wc.status && wc.opcode == IBV_WC_ATOMIC_WRITE);
	wc = await_completion(&a);
	REQUIRE(!wc.status && (int)wc.opcode == WC_FLUSH && !memcmp(b.bytes, &word, 8));
}

/* A list longer than one batch stops at its bad request, and what came before is done. */
CHECK(bad_request_in_list)
{
	enum {
		GOOD = 100
	};
	struct ibv_send_wr wrs[GOOD + 2], *bad;
	struct ibv_wc wcs[GOOD + 2];
	struct ibv_sge sges[3];
	struct end a, b;
	int n = 0;

	open_ends(&a, &b);
	strcpy(a.bytes, "cba");
	for (int i = 0; i < 3; i++)
		sges[i] = (struct ibv_sge){(uintptr_t)a.bytes + 2 - i, 1, a.mr->lkey};
	for (int i = 0; i < GOOD + 2; i++)
		wrs[i] = (struct ibv_send_wr){
			.wr_id = i,
			.next = i <= GOOD ? &wrs[i + 1] : NULL,
			.sg_list = sges,
			.num_sge = 3,
			.opcode = i == GOOD ? IBV_WR_TSO : IBV_WR_RDMA_WRITE,
			.send_flags = IBV_SEND_SIGNALED | (i % 2 ? IBV_SEND_INLINE : 0),
			.wr.rdma = {(uintptr_t)b.bytes + 3 * i, b.mr->rkey},
		};
	REQUIRE(ibv_post_send(a.qp, wrs, &bad) == EOPNOTSUPP && bad == &wrs[GOOD]);
	REQUIRE(ibv_post_send(a.qp, wrs, &bad) == ENOMEM && bad == &wrs[DEPTH - GOOD]);
	while (n < GOOD)
		n += ibv_poll_cq(a.cq, GOOD - n, &wcs[n]);
	for (int i = 0; i < GOOD; i++)
		REQUIRE(wcs[i].wr_id == (uint64_t)i && !wcs[i].status &&
			!memcmp(b.bytes + 3 * i, "abc", 3));
	REQUIRE(!b.bytes[3 * GOOD]);
}

/* A slow machine only makes this take longer, which passes. */
CHECK(rate_limit)
{
	enum {
		KBIT_PER_S = 8000,
		MESSAGES = 10,
		LEAST_MS = MESSAGES * SIZE * 8 / KBIT_PER_S / 2
	};
	struct ibv_qp_init_attr init;
	struct ibv_qp_attr attr;
	struct timespec start, end;
	struct end a, b;

	open_ends(&a, &b);
	REQUIRE(!ibv_modify_qp_rate_limit(a.qp, &(struct ibv_qp_rate_limit_attr){KBIT_PER_S}));
	REQUIRE(!ibv_query_qp(a.qp, &attr, IBV_QP_RATE_LIMIT, &init) &&
		attr.rate_limit == KBIT_PER_S);
	clock_gettime(CLOCK_MONOTONIC, &start);
	for (int i = 0; i < MESSAGES; i++) {
		post(&a, IBV_WR_RDMA_WRITE, b.mr, SIZE);
		REQUIRE(!await_completion(&a).status);
	}
	clock_gettime(CLOCK_MONOTONIC, &end);
	REQUIRE((end.tv_sec - start.tv_sec) * 1000 + (end.tv_nsec - start.tv_nsec) / 1000000 >=
		LEAST_MS);
}

CHECK(unsupported)
{
	struct end a = open_end(), b = open_end();
	struct ibv_qp_init_attr raw = {
		.send_cq = a.cq, .recv_cq = a.cq, .qp_type = IBV_QPT_RAW_PACKET};
	struct ibv_xrcd_init_attr shared = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS,
					    fileno(tmpfile()), O_CREAT};

#define REFUSED(failure) REQUIRE((errno = 0, failure) && errno == EOPNOTSUPP)
	REFUSED(!ibv_create_qp(a.pd, &raw));
	REFUSED(!ibv_reg_dmabuf_mr(a.pd, 0, SIZE, 0, -1, 0));
	REFUSED(!ibv_import_pd(a.context, 0));
	REQUIRE(ibv_open_xrcd(a.context, &shared) && ibv_open_xrcd(a.context, &shared));
	REFUSED(!ibv_open_xrcd(b.context, &shared));
}
