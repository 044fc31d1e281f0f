// SPDX-License-Identifier: MIT
/*
 * One libibverbs QP, worked by remote control. Each line of standard input is a
 * command with numbers, and each draws one line of numbers. Any failure ends it.
 */
#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <net/if.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define NEED(holds) ((holds) ? (void)0 : (perror(#holds), exit(1)))

enum {
	SIZE = 16384,
	QKEY = 0x11223344,
	FIRST_PSN = 0xfffffe,
	REMOTE_RIGHTS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
};

static struct ibv_context *device;
static struct ibv_pd *pd;
static struct ibv_mr *mr;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_qp *qp;
static struct ibv_ah *ah;
static struct ibv_mw *window;
static uint32_t peer_qpn;
static _Alignas(4096) unsigned char memory[SIZE];

static uint64_t number(void)
{
	unsigned long long n;

	NEED(scanf("%llu", &n) == 1);
	return n;
}

static union ibv_gid gid(void)
{
	char text[INET6_ADDRSTRLEN];
	union ibv_gid gid;

	NEED(scanf("%45s", text) == 1 && inet_pton(AF_INET6, text, &gid) == 1);
	return gid;
}

/* create TYPE USES_SRQ: answers the QP's number, and the MR's address and key. */
static void create(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	struct ibv_qp_init_attr_ex init = {
		.qp_type = number(),
		.cap = {8, 8, 1, 1, 0},
		.sq_sig_all = 1,
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
	};

	if (init.qp_type == IBV_QPT_RC)
		init.send_ops_flags = IBV_QP_EX_WITH_ATOMIC_WRITE;
	NEED(devices && devices[0] && (device = ibv_open_device(devices[0])));
	NEED(init.pd = pd = ibv_alloc_pd(device));
	NEED(mr = ibv_reg_mr(pd, memory, SIZE,
			     IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE_RIGHTS));
	NEED(init.send_cq = init.recv_cq = cq = ibv_create_cq(device, 16, NULL, NULL, 0));
	if (number())
		NEED(init.srq = srq =
			     ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {8, 1}}));
	NEED(qp = ibv_create_qp_ex(device, &init));
	printf("%u %llu %u", qp->qp_num, (unsigned long long)(uintptr_t)memory, mr->rkey);
}

/* connect GID_INDEX PEER_GID PEER_QPN */
static void connect_qp(void)
{
	bool rc = qp->qp_type == IBV_QPT_RC, ud = qp->qp_type == IBV_QPT_UD;
	struct ibv_qp_attr attr = {
		.port_num = 1,
		.qkey = QKEY,
		.qp_access_flags = REMOTE_RIGHTS,
		.path_mtu = IBV_MTU_1024,
		.rq_psn = FIRST_PSN,
		.sq_psn = FIRST_PSN,
		.max_rd_atomic = 16,
		.max_dest_rd_atomic = 16,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
		.ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 64},
	};
	int masks[] = {
		[IBV_QPS_INIT] =
			IBV_QP_PKEY_INDEX | IBV_QP_PORT | (ud ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS),
		[IBV_QPS_RTR] =
			(ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN) |
			(rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0),
		[IBV_QPS_RTS] =
			IBV_QP_SQ_PSN | (rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
							 IBV_QP_MAX_QP_RD_ATOMIC
					    : 0),
	};

	attr.ah_attr.grh.sgid_index = number();
	attr.ah_attr.grh.dgid = gid();
	attr.dest_qp_num = peer_qpn = number();
	for (attr.qp_state = IBV_QPS_INIT; attr.qp_state <= IBV_QPS_RTS; attr.qp_state++)
		NEED(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | masks[attr.qp_state]));
	if (ud)
		NEED(ah = ibv_create_ah(pd, &attr.ah_attr));
}

/* join GROUP_GID INTERFACE: attaching a QP does not make the host a member, so a socket does. */
static void join(void)
{
	union ibv_gid group = gid();
	bool ipv6 = group.raw[0] == 0xff;
	struct ip_mreqn request4 = {0};
	struct ipv6_mreq request6;
	char name[IF_NAMESIZE];

	NEED(scanf("%15s", name) == 1);
	request4.imr_ifindex = request6.ipv6mr_interface = if_nametoindex(name);
	memcpy(&request4.imr_multiaddr, group.raw + 12, 4);
	memcpy(&request6.ipv6mr_multiaddr, group.raw, 16);
	if (ipv6)
		NEED(!setsockopt(socket(AF_INET6, SOCK_DGRAM, 0), IPPROTO_IPV6, IPV6_JOIN_GROUP,
				 &request6, sizeof(request6)));
	else
		NEED(!setsockopt(socket(AF_INET, SOCK_DGRAM, 0), IPPROTO_IP, IP_ADD_MEMBERSHIP,
				 &request4, sizeof(request4)));
	NEED(!ibv_attach_mcast(qp, &group, 0));
}

/* put LENGTH BYTE...: fills the start of the memory, and clears the rest. */
static void put(void)
{
	uint64_t length = number();

	for (size_t i = 0; i < SIZE; i++)
		memory[i] = i < length ? number() : 0;
}

/* get LENGTH: answers the start of the memory. */
static void get(void)
{
	uint64_t length = number();

	for (size_t i = 0; i < length && i < SIZE; i++)
		printf("%u ", memory[i]);
}

/* receive */
static void receive(void)
{
	struct ibv_sge buffer = {(uintptr_t)memory, SIZE, mr->lkey};
	struct ibv_recv_wr wr = {.sg_list = &buffer, .num_sge = 1}, *bad;

	NEED(!(srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(qp, &wr, &bad)));
}

/* post OPCODE LENGTH ADDRESS KEY IMMEDIATE: an atomic adds the last, or swaps it for all ones. */
static void post(void)
{
	struct ibv_sge buffer = {(uintptr_t)memory, 0, mr->lkey};
	struct ibv_send_wr wr = {.opcode = number(), .sg_list = &buffer, .num_sge = 1}, *bad;
	struct ibv_qp_ex *extended = ibv_qp_to_qp_ex(qp);

	buffer.length = number();
	wr.wr.rdma.remote_addr = number();
	wr.wr.rdma.rkey = number();
	wr.imm_data = htonl(number());
	if (wr.opcode == IBV_WR_ATOMIC_WRITE) {
		NEED(extended && extended->wr_atomic_write);
		ibv_wr_start(extended);
		ibv_wr_atomic_write(extended, wr.wr.rdma.rkey, wr.wr.rdma.remote_addr, memory);
		NEED(!ibv_wr_complete(extended));
		return;
	}
	if (wr.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || wr.opcode == IBV_WR_ATOMIC_CMP_AND_SWP)
		wr.wr.atomic = (typeof(wr.wr.atomic)){wr.wr.rdma.remote_addr, ntohl(wr.imm_data),
						      ~(uint64_t)0, wr.wr.rdma.rkey};
	if (wr.opcode == IBV_WR_SEND_WITH_INV)
		wr.invalidate_rkey = wr.wr.rdma.rkey;
	if (ah)
		wr.wr.ud = (typeof(wr.wr.ud)){ah, peer_qpn, QKEY};
	NEED(!ibv_post_send(qp, &wr, &bad));
}

/* bind TYPE LENGTH: binds the one window to the start of the memory, and answers its key. */
static void bind_window(void)
{
	enum ibv_mw_type type = number();
	struct ibv_mw_bind bind = {.bind_info = {mr, (uintptr_t)memory, number(), REMOTE_RIGHTS}};
	struct ibv_send_wr wr = {.opcode = IBV_WR_BIND_MW}, *bad;

	NEED(window || (window = ibv_alloc_mw(pd, type)));
	if (type == IBV_MW_TYPE_1) {
		NEED(!ibv_bind_mw(qp, window, &bind));
	} else {
		wr.bind_mw =
			(typeof(wr.bind_mw)){window, ibv_inc_rkey(window->rkey), bind.bind_info};
		NEED(!ibv_post_send(qp, &wr, &bad));
		window->rkey = wr.bind_mw.rkey;
	}
	printf("%u", window->rkey);
}

/* poll: answers a completion's status, length, flags, and immediate or invalidated key. */
static void await_completion(void)
{
	struct ibv_wc wc;
	int n;

	while (!(n = ibv_poll_cq(cq, 1, &wc)))
		usleep(500);
	NEED(n > 0);
	printf("%u %u %u %u", wc.status, wc.byte_len, wc.wc_flags,
	       wc.wc_flags & IBV_WC_WITH_IMM ? ntohl(wc.imm_data) : wc.invalidated_rkey);
}

int main(void)
{
	static const struct {
		const char *name;
		void (*run)(void);
	} commands[] = {
		{"create", create},
		{"connect", connect_qp},
		{"join", join},
		{"put", put},
		{"get", get},
		{"receive", receive},
		{"post", post},
		{"bind", bind_window},
		{"poll", await_completion},
		{NULL, NULL},
	};
	char name[16];

	while (scanf("%15s", name) == 1) {
		size_t i = 0;

		while (commands[i].name && strcmp(commands[i].name, name))
			i++;
		NEED(commands[i].run);
		commands[i].run();
		NEED(putchar('\n') != EOF && !fflush(stdout));
	}
	return 0;
}
