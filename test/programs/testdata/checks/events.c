/* Programs that keep coming for completion events, and so are woken by packets themselves. */
#include <poll.h>
#include <pthread.h>
#include <signal.h>

#include "checks.h"

/* This outlasts the watchdog that takes the doorbells back. */
enum {
	ABSENCE_US = 3000
};

/* Returns how many completions were behind the event. Like Valkey 8, it acknowledges only those. */
static int serve(struct end *end, bool solicited_only)
{
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *context;
	int found = 0;

	REQUIRE(!ibv_get_cq_event(end->channel, &cq, &context) && cq == end->cq);
	REQUIRE(!ibv_req_notify_cq(cq, solicited_only));
	for (; ibv_poll_cq(cq, 1, &wc) > 0; found++) {
		REQUIRE_EQUAL(wc.status, IBV_WC_SUCCESS);
		ibv_ack_cq_events(cq, 1);
		post_receive(end);
	}
	return found;
}

static void open_server(struct end *client, struct end *server)
{
	connect_ends(client, server);
	post_receive(server);
	REQUIRE(!ibv_req_notify_cq(server->cq, 0));
}

/* The descriptors are blocking, so one that was readable for nothing would hang this. */
CHECK(readable_channel_has_an_event)
{
	struct end clients[2] = {open_end(), open_end()}, servers[2] = {open_end()};
	struct pollfd fds[2];
	int empty = 0;

	servers[1] = end_in(servers[0].context);
	for (int i = 0; i < 2; i++) {
		open_server(&clients[i], &servers[i]);
		fds[i] = (struct pollfd){servers[i].channel->fd, POLLIN};
	}
	/* Only a packet's own arrival wakes the wrong channel. */
	for (int round = 1; round < 1000 || empty < 20; round++) {
		struct end *client = &clients[round % 2];

		REQUIRE(round < 100000);
		post(client, IBV_WR_SEND, client->mr, 8);
		for (int received = 0; !received;) {
			REQUIRE(poll(fds, 2, -1) > 0);
			/* The packet is taken by another call, or by another thread. */
			if (round % 7 == 0)
				ibv_poll_cq(servers[0].cq, 0, NULL);
			if (round % 101 == 0)
				usleep(ABSENCE_US);
			for (int i = 0; i < 2; i++) {
				int found = fds[i].revents ? serve(&servers[i], false) : -1;

				received += found > 0;
				empty += !found;
			}
		}
		REQUIRE_EQUAL(await_completion(client).status, IBV_WC_SUCCESS);
	}
	for (int i = 0; i < 2; i++)
		REQUIRE(!ibv_destroy_qp(servers[i].qp) && !ibv_destroy_cq(servers[i].cq));
}

static void send_and_serve(struct end *client, struct end *server, bool solicited_only)
{
	post(client, IBV_WR_SEND, client->mr, 8);
	REQUIRE(poll(&(struct pollfd){server->channel->fd, POLLIN}, 1, -1) == 1);
	if (!serve(server, solicited_only)) {
		await_completion(server);
		post_receive(server);
	}
	REQUIRE_EQUAL(await_completion(client).status, IBV_WC_SUCCESS);
}

static void keep_busy(struct end *client, struct end *server)
{
	open_server(client, server);
	for (int i = 0; i < 100; i++)
		send_and_serve(client, server, false);
}

CHECK(work_goes_on_once_events_are_left)
{
	struct end client = open_end(), server = open_end();

	keep_busy(&client, &server);
	verify_transfer(&client, server.mr);
}

CHECK(solicited_only_gets_no_empty_event)
{
	struct end client = open_end(), server = open_end();

	keep_busy(&client, &server);
	send_and_serve(&client, &server, true);
	post(&client, IBV_WR_SEND, client.mr, 8);
	REQUIRE_EQUAL(await_completion(&client).status, IBV_WC_SUCCESS);
	REQUIRE(!poll(&(struct pollfd){server.channel->fd, POLLIN}, 1, 10));
}

enum {
	STRICT_ROUNDS = 300
};

/* As perftest does, it expects a completion behind every event. */
static void *receive_strictly(void *server)
{
	struct end *end = server;
	struct ibv_cq *cq;
	struct ibv_wc wc;
	void *context;

	for (int i = 0; i < STRICT_ROUNDS; i++) {
		REQUIRE(!ibv_get_cq_event(end->channel, &cq, &context));
		REQUIRE(!ibv_req_notify_cq(cq, 0) && ibv_poll_cq(cq, 1, &wc) == 1);
		post_receive(end);
	}
	return NULL;
}

static void ignore(int number)
{
}

CHECK(blocked_thread_gets_only_real_events)
{
	struct end client = open_end(), server = open_end();
	pthread_t thread;

	open_server(&client, &server);
	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
	REQUIRE(!pthread_create(&thread, NULL, receive_strictly, &server));
	for (int i = 0; i < STRICT_ROUNDS; i++) {
		usleep(300); /* past its spin */
		REQUIRE(!pthread_kill(thread, SIGUSR1));
		post(&client, IBV_WR_RDMA_WRITE, server.mr, 8);
		post(&client, IBV_WR_SEND, client.mr, 8);
		REQUIRE(!await_completion(&client).status && !await_completion(&client).status);
	}
	REQUIRE(!pthread_join(thread, NULL));
}
