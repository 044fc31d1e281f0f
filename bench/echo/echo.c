/*
 * echo: 64-byte messages go to a server and back, one at a time on each connection. Both
 * ends sleep in their own epoll, on a socket or a completion channel for each connection.
 */
#include <errno.h>
#include <netinet/tcp.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <arpa/inet.h>
#include <time.h>
#include <unistd.h>

enum {
	PORT = 7472,
	MAX_CONNS = 256,
	RECEIVES = 16,
	SIGNAL_EVERY = 32,
	SEND_DEPTH = 4 * SIGNAL_EVERY,
};

struct message {
	uint64_t number;
	char rest[56];
};

struct conn {
	int fd;
	struct rdma_cm_id *id;
	struct ibv_comp_channel *channel;
	struct ibv_cq *cq;
	struct ibv_mr *mr;
	uint64_t sent;
	struct message out, in[RECEIVES];
};

static struct conn *conns;
static struct rdma_event_channel *cm;
static bool tcp, client, stopping;
static int epoll, active;

static void check(bool ok, const char *what)
{
	if (!ok) {
		fprintf(stderr, "echo: %s: %s\n", what, strerror(errno));
		exit(1);
	}
}

static double now(void)
{
	struct timespec t;

	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec + t.tv_nsec / 1e9;
}

static void watch(int fd, struct conn *c)
{
	struct epoll_event event = {.events = EPOLLIN, .data.ptr = c};

	check(!epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event), "epoll_ctl");
}

static void post_receive(struct conn *c, uint64_t slot)
{
	struct ibv_sge sge = {(uintptr_t)&c->in[slot], sizeof(c->in[slot]), c->mr->lkey};
	struct ibv_recv_wr wr = {.wr_id = slot, .sg_list = &sge, .num_sge = 1}, *bad;

	check(!(errno = ibv_post_recv(c->id->qp, &wr, &bad)), "ibv_post_recv");
}

static void send_next(struct conn *c)
{
	struct ibv_sge sge = {(uintptr_t)&c->out, sizeof(c->out)};
	struct ibv_send_wr wr = {.sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND}, *bad;

	c->out.number = ++c->sent;
	if (tcp) {
		check(write(c->fd, &c->out, sizeof(c->out)) == sizeof(c->out), "write");
		return;
	}
	sge.lkey = c->mr->lkey;
	wr.send_flags = c->sent % SIGNAL_EVERY ? 0 : IBV_SEND_SIGNALED;
	check(!(errno = ibv_post_send(c->id->qp, &wr, &bad)), "ibv_post_send");
}

static void arrived(struct conn *c, const struct message *m, size_t size)
{
	errno = EBADMSG;
	check(size == sizeof(*m) && m->number == c->sent + !client, "receive");
	if (stopping)
		active--;
	else
		send_next(c);
}

static void read_socket(struct conn *c)
{
	ssize_t n = read(c->fd, c->in, sizeof(c->in[0]));

	check(n >= 0, "read");
	if (n > 0 || client) {
		arrived(c, c->in, n);
		return;
	}
	close(c->fd);
	active--;
}

static void read_channel(struct conn *c)
{
	struct ibv_wc done[RECEIVES];
	void *context;
	int n;

	check(!ibv_get_cq_event(c->channel, &c->cq, &context), "ibv_get_cq_event");
	ibv_ack_cq_events(c->cq, 1);
	check(!(errno = ibv_req_notify_cq(c->cq, 0)), "ibv_req_notify_cq");
	while ((n = ibv_poll_cq(c->cq, RECEIVES, done)) > 0) {
		for (struct ibv_wc *wc = done; wc < done + n; wc++) {
			if (!client && wc->status == IBV_WC_WR_FLUSH_ERR)
				continue; /* The client has gone. */
			errno = EIO;
			check(wc->status == IBV_WC_SUCCESS, ibv_wc_status_str(wc->status));
			if (wc->opcode == IBV_WC_RECV) {
				arrived(c, &c->in[wc->wr_id], wc->byte_len);
				post_receive(c, wc->wr_id);
			}
		}
	}
	check(n == 0, "ibv_poll_cq");
}

static void make_queues(struct conn *c)
{
	struct ibv_qp_init_attr attr = {.cap = {SEND_DEPTH, RECEIVES, 1, 1}, .qp_type = IBV_QPT_RC};

	check((c->channel = ibv_create_comp_channel(c->id->verbs)), "ibv_create_comp_channel");
	c->cq = ibv_create_cq(c->id->verbs, SEND_DEPTH + RECEIVES, c, c->channel, 0);
	check(c->cq, "ibv_create_cq");
	attr.send_cq = attr.recv_cq = c->cq;
	check(!rdma_create_qp(c->id, NULL, &attr), "rdma_create_qp");
	check((c->mr = ibv_reg_mr(c->id->pd, c, sizeof(*c), IBV_ACCESS_LOCAL_WRITE)), "ibv_reg_mr");
	for (int slot = 0; slot < RECEIVES; slot++)
		post_receive(c, slot);
	check(!(errno = ibv_req_notify_cq(c->cq, 0)), "ibv_req_notify_cq");
	watch(c->channel->fd, c);
}

static struct rdma_cm_id *await(enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *id;

	check(!rdma_get_cm_event(cm, &event), "rdma_get_cm_event");
	errno = EPROTO;
	check(event->event == type, rdma_event_str(event->event));
	id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static void use_socket(struct conn *c)
{
	check(!setsockopt(c->fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)), "TCP_NODELAY");
	watch(c->fd, c);
}

static struct rdma_conn_param retries = {.retry_count = 7, .rnr_retry_count = 7};

static void dial(struct conn *c, struct sockaddr_in *server)
{
	if (tcp) {
		c->fd = socket(AF_INET, SOCK_STREAM, 0);
		check(!connect(c->fd, (struct sockaddr *)server, sizeof(*server)), "connect");
		use_socket(c);
		return;
	}
	check(!rdma_create_id(cm, &c->id, c, RDMA_PS_TCP), "rdma_create_id");
	check(!rdma_resolve_addr(c->id, NULL, (struct sockaddr *)server, 2000), "resolve");
	await(RDMA_CM_EVENT_ADDR_RESOLVED);
	check(!rdma_resolve_route(c->id, 2000), "rdma_resolve_route");
	await(RDMA_CM_EVENT_ROUTE_RESOLVED);
	make_queues(c);
	check(!rdma_connect(c->id, &retries), "rdma_connect");
	await(RDMA_CM_EVENT_ESTABLISHED);
}

static void accept_sockets(struct sockaddr_in *address)
{
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	check(!setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int)), "SO_REUSEADDR");
	check(!bind(fd, (struct sockaddr *)address, sizeof(*address)), "bind");
	check(!listen(fd, MAX_CONNS), "listen");
	for (struct conn *c = conns; c < conns + active; c++) {
		check((c->fd = accept(fd, NULL, NULL)) >= 0, "accept");
		use_socket(c);
	}
}

static void accept_qps(struct sockaddr_in *address)
{
	struct rdma_cm_event *event;
	struct rdma_cm_id *listener;
	struct conn *c = conns;

	check(!rdma_create_id(cm, &listener, NULL, RDMA_PS_TCP), "rdma_create_id");
	check(!rdma_bind_addr(listener, (struct sockaddr *)address), "rdma_bind_addr");
	check(!rdma_listen(listener, MAX_CONNS), "rdma_listen");
	for (int established = 0; established < active; rdma_ack_cm_event(event)) {
		check(!rdma_get_cm_event(cm, &event), "rdma_get_cm_event");
		if (event->event == RDMA_CM_EVENT_ESTABLISHED) {
			established++;
			continue;
		}
		errno = EPROTO;
		check(event->event == RDMA_CM_EVENT_CONNECT_REQUEST && c < conns + active,
		      rdma_event_str(event->event));
		c->id = event->id;
		make_queues(c);
		check(!rdma_accept(c++->id, &retries), "rdma_accept");
	}
	watch(cm->fd, NULL);
}

/* A server runs until its connections have closed, and a client until the deadline. */
static void run(double deadline)
{
	struct epoll_event events[MAX_CONNS];

	while (active > 0) {
		int n = epoll_wait(epoll, events, MAX_CONNS, -1);

		check(n >= 0 || errno == EINTR, "epoll_wait");
		stopping = client && now() > deadline;
		for (int i = 0; i < n; i++) {
			if (!events[i].data.ptr) {
				await(RDMA_CM_EVENT_DISCONNECTED);
				active--;
			} else if (tcp) {
				read_socket(events[i].data.ptr);
			} else {
				read_channel(events[i].data.ptr);
			}
		}
	}
}

static void measure(struct sockaddr_in *server, int count, double seconds)
{
	unsigned long long echoes = 0;
	double start;

	for (int i = 0; i < count; i++)
		dial(&conns[i], server);
	start = now();
	for (int i = 0; i < count; i++)
		send_next(&conns[i]);
	run(start + seconds);
	seconds = now() - start;
	for (int i = 0; i < count; i++) {
		echoes += conns[i].sent;
		check(tcp || !rdma_disconnect(conns[i].id), "rdma_disconnect");
	}
	printf("echoes per-second\n%llu %.1f\n", echoes, echoes / seconds);
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};

	client = argc == 5;
	tcp = argc > 1 && !strcmp(argv[1], "tcp");
	active = argc > 2 ? atoi(argv[2]) : 0;
	if ((argc != 3 && !client) || (!tcp && strcmp(argv[1], "rdma")) || active < 1 ||
	    active > MAX_CONNS || (client && inet_pton(AF_INET, argv[3], &address.sin_addr) != 1)) {
		fputs("usage: echo tcp|rdma CONNECTIONS [SERVER-IPV4 SECONDS]\n", stderr);
		return 2;
	}
	check((conns = calloc(active, sizeof(*conns))), "calloc");
	check((epoll = epoll_create1(0)) >= 0, "epoll_create1");
	check(tcp || (cm = rdma_create_event_channel()), "rdma_create_event_channel");
	if (client) {
		measure(&address, active, atof(argv[4]));
		return 0;
	}
	(tcp ? accept_sockets : accept_qps)(&address);
	run(0);
	return 0;
}
