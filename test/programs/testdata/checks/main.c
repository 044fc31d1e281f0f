/* With no argument, lists the checks. With one, runs it. */
#include <sys/wait.h>

#include "checks.h"

char situation[128];

static struct {
	const char *name;
	void (*run)(void);
} checks[128];
static int count;

void add_check(const char *name, void (*run)(void))
{
	checks[count].name = name;
	checks[count++].run = run;
}

int main(int argc, char **argv)
{
	for (int i = 0; i < count; i++) {
		if (argc == 1) {
			puts(checks[i].name);
		} else if (strcmp(argv[1], checks[i].name) == 0) {
			checks[i].run();
			return 0;
		}
	}
	return argc > 1;
}

int status_of(void (*run)(void))
{
	pid_t child = fork();
	int status;

	if (!child) {
		run();
		_exit(0);
	}
	REQUIRE(child > 0 && waitpid(child, &status, 0) == child);
	return status;
}

struct end open_end(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_context *context;

	REQUIRE(devices && (context = ibv_open_device(devices[0])));
	ibv_free_device_list(devices);
	return end_in(context);
}

struct end end_in(struct ibv_context *context)
{
	struct ibv_qp_init_attr_ex attr = {
		.cap = {DEPTH, DEPTH, 3, 3, 64},
		.qp_type = IBV_QPT_RC,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	struct ibv_cq_init_attr_ex cq_attr = {
		.cqe = 2 * DEPTH,
		.cq_context = (void *)1, /* programs store small numbers there */
		.wc_flags = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
	};
	struct end e = {context};

	REQUIRE(attr.pd = e.pd = ibv_alloc_pd(e.context));
	REQUIRE(cq_attr.channel = e.channel = ibv_create_comp_channel(e.context));
	REQUIRE(e.cq_ex = ibv_create_cq_ex(e.context, &cq_attr));
	attr.send_cq = attr.recv_cq = e.cq = ibv_cq_ex_to_cq(e.cq_ex);
	REQUIRE(e.qp = ibv_create_qp_ex(e.context, &attr));
	REQUIRE(e.bytes = calloc(1, SIZE));
	REQUIRE(e.mr = ibv_reg_mr(e.pd, e.bytes, SIZE, ALL_ACCESS | ACCESS_FLUSH_GLOBAL));
	return e;
}

static _Thread_local uint8_t connections;

static void connect_to(struct end *end, const struct end *peer)
{
	struct ibv_qp_attr attr = {
		.qp_state = IBV_QPS_INIT,
		.port_num = 1,
		.qp_access_flags = ALL_ACCESS | ACCESS_FLUSH_GLOBAL,
		.path_mtu = IBV_MTU_4096,
		.dest_qp_num = peer->qp->qp_num,
		.ah_attr = {.is_global = 1, .port_num = 1},
		.max_rd_atomic = 1,
		.max_dest_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};

	/* Packets of the last connection may still be on their way. */
	attr.sq_psn = attr.rq_psn = connections << 16;
	REQUIRE(!ibv_query_gid(peer->context, 1, 0, &attr.ah_attr.grh.dgid));
	REQUIRE(!ibv_modify_qp(end->qp, &attr,
			       IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT |
				       IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	REQUIRE(!ibv_modify_qp(end->qp, &attr,
			       IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
				       IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
				       IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	REQUIRE(!ibv_modify_qp(end->qp, &attr,
			       IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
				       IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

void connect_ends(struct end *a, struct end *b)
{
	connect_to(a, b);
	connect_to(b, a);
	connections++;
}

void reconnect_ends(struct end *a, struct end *b)
{
	struct ibv_qp_attr reset = {.qp_state = IBV_QPS_RESET};
	struct ibv_wc wc;

	REQUIRE(!ibv_modify_qp(a->qp, &reset, IBV_QP_STATE));
	REQUIRE(!ibv_modify_qp(b->qp, &reset, IBV_QP_STATE));
	while (ibv_poll_cq(a->cq, 1, &wc) > 0 || ibv_poll_cq(b->cq, 1, &wc) > 0)
		;
	connect_ends(a, b);
}

void open_ends(struct end *a, struct end *b)
{
	*a = open_end();
	*b = open_end();
	connect_ends(a, b);
}

void post(struct end *end, enum ibv_wr_opcode opcode, const struct ibv_mr *remote, uint32_t length)
{
	struct ibv_sge sge = {(uintptr_t)end->bytes, length, end->mr->lkey};
	struct ibv_send_wr *bad, wr = {
					 .sg_list = &sge,
					 .num_sge = 1,
					 .opcode = opcode,
					 .send_flags = IBV_SEND_SIGNALED,
					 .wr.rdma = {(uintptr_t)remote->addr, remote->rkey},
				 };

	REQUIRE(!ibv_post_send(end->qp, &wr, &bad));
}

void post_receive(struct end *end)
{
	struct ibv_sge sge = {(uintptr_t)end->bytes, SIZE, end->mr->lkey};
	struct ibv_recv_wr *bad, wr = {.wr_id = 77, .sg_list = &sge, .num_sge = 1};

	REQUIRE(!ibv_post_recv(end->qp, &wr, &bad));
}

struct ibv_wc await_completion(struct end *end)
{
	struct ibv_wc wc;
	int n;

	while (!(n = ibv_poll_cq(end->cq, 1, &wc)))
		;
	REQUIRE(n == 1);
	return wc;
}

void verify_transfer(struct end *end, const struct ibv_mr *remote)
{
	for (int i = 0; i < SIZE; i++)
		end->bytes[i] = random();
	post(end, IBV_WR_RDMA_WRITE, remote, SIZE);
	REQUIRE(await_completion(end).status == IBV_WC_SUCCESS);
	REQUIRE(!memcmp(end->bytes, remote->addr, SIZE));
	memset(end->bytes, 0, SIZE);
	post(end, IBV_WR_RDMA_READ, remote, SIZE);
	REQUIRE(await_completion(end).status == IBV_WC_SUCCESS);
	REQUIRE(!memcmp(end->bytes, remote->addr, SIZE));
}
