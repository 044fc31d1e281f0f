/*
 * Listens on 0.0.0.0. For each address that it reads from a FIFO, it connects to that
 * listener there, makes a QP at both ends, and prints their device.
 */
#include <arpa/inet.h>
#include <err.h>
#include <stdio.h>
#include <unistd.h>
#include <rdma/rdma_cma.h>

static struct rdma_cm_id *new_id(void)
{
	struct rdma_cm_id *id;

	if (rdma_create_id(rdma_create_event_channel(), &id, NULL, RDMA_PS_TCP))
		err(1, "make an ID");
	return id;
}

static struct rdma_cm_id *await(struct rdma_cm_id *id, enum rdma_cm_event_type type)
{
	struct rdma_cm_event *event;

	if (rdma_get_cm_event(id->channel, &event) || event->event != type)
		errx(1, "%s did not come", rdma_event_str(type));
	id = event->id;
	rdma_ack_cm_event(event);
	return id;
}

static void add_qp(struct rdma_cm_id *id)
{
	if (rdma_create_qp(id, NULL,
			   &(struct ibv_qp_init_attr){.cap = {1, 1, 1, 1}, .qp_type = IBV_QPT_RC}))
		err(1, "make a QP");
}

static void *serve(void *listener)
{
	for (;;) {
		struct rdma_cm_id *id = await(listener, RDMA_CM_EVENT_CONNECT_REQUEST);

		if (rdma_migrate_id(id, rdma_create_event_channel()))
			err(1, "migrate");
		add_qp(id);
		if (rdma_accept(id, NULL))
			err(1, "accept");
	}
	return NULL;
}

/* It is refused until the listener has taken the device up. */
static struct rdma_cm_id *connect_to(struct sockaddr_in *address)
{
	for (;; usleep(100000)) {
		struct rdma_cm_id *id;

		if (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) ||
		    rdma_resolve_addr(
			    id,
			    (struct sockaddr *)&(struct sockaddr_in){AF_INET, 0, address->sin_addr},
			    (struct sockaddr *)address, 10000) ||
		    rdma_resolve_route(id, 10000))
			err(1, "resolve");
		add_qp(id);
		if (!rdma_connect(id, NULL))
			return id;
		if (errno != ECONNREFUSED)
			err(1, "connect");
		rdma_destroy_qp(id);
		rdma_destroy_id(id);
	}
}

int main(int argc, char **argv)
{
	struct sockaddr_in address = {AF_INET};
	struct rdma_cm_id *listener = new_id();
	FILE *orders = fopen(argv[1], "r");
	pthread_t server;
	char text[32];

	if (!orders || rdma_bind_addr(listener, (struct sockaddr *)&address) ||
	    rdma_listen(listener, 1))
		err(1, "listen");
	address.sin_port = rdma_get_src_port(listener);
	pthread_create(&server, NULL, serve, listener);
	setlinebuf(stdout);
	while (fgets(text, sizeof(text), orders) && inet_aton(text, &address.sin_addr))
		puts(ibv_get_device_name(connect_to(&address)->verbs->device));
	return 0;
}
