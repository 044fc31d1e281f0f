/* Enhanced connection establishment, by which two xroce ends agree on their extensions. */
#include "checks.h"

enum {
	MELLANOX = 0x15b3
};

static struct ibv_ece query(const struct end *end)
{
	struct ibv_ece ece;

	REQUIRE(!ibv_query_ece(end->qp, &ece));
	return ece;
}

static void set(const struct end *end, struct ibv_ece ece)
{
	REQUIRE(!ibv_set_ece(end->qp, &ece));
}

static void require_extensions(struct end *a, struct end *b, bool used)
{
	connect_ends(a, b);
	REQUIRE(!!query(a).options == used && !!query(b).options == used);
	verify_transfer(a, b->mr);
}

CHECK(ece_between_two_ends)
{
	struct end a = open_end(), b = open_end(), c = open_end(), d = open_end();
	struct ibv_ece offer = query(&c);

	/* As NCCL does it. mlx5 would refuse any vendor but 0, with an errno that ends the job. */
	REQUIRE(!query(&a).vendor_id);
	set(&b, query(&a));
	set(&a, query(&b));
	require_extensions(&a, &b, true);
	REQUIRE(ibv_set_ece(a.qp, &offer) == EINVAL);

	set(&c, query(&d));
	set(&d, offer);
	require_extensions(&c, &d, true);
}

static void require_standard(struct ibv_ece (*choose)(const struct end *))
{
	struct end a = open_end(), b = open_end();

	set(&a, choose(&a));
	require_extensions(&a, &b, false);
}

static struct ibv_ece foreign(const struct end *end)
{
	return (struct ibv_ece){MELLANOX, ~0U};
}

/* As UCX_RC_ECE=inf does. */
static struct ibv_ece every_option(const struct end *end)
{
	return (struct ibv_ece){query(end).vendor_id, ~0U};
}

CHECK(ece_not_from_the_peer)
{
	require_standard(foreign);
	require_standard(every_option);
	require_standard(query);
}

/* Returns what the listener hears of an offer for the end's own QP. */
static struct ibv_ece heard(const struct end *end, struct ibv_ece offer)
{
	struct rdma_cm_id *listener = new_listener(), *client = new_client(listener);
	struct ibv_ece remote;

	REQUIRE(!rdma_set_local_ece(client, &offer));
	REQUIRE(!rdma_connect(client, &(struct rdma_conn_param){.qp_num = end->qp->qp_num}));
	REQUIRE(!rdma_get_remote_ece(next_event(listener, RDMA_CM_EVENT_CONNECT_REQUEST)->id,
				     &remote));
	return remote;
}

CHECK(ece_through_the_cm)
{
	struct end a = open_end(), b = open_end(), stray = open_end();

	REQUIRE(!heard(&stray, every_option(&stray)).options);
	set(&b, heard(&a, query(&a)));
	set(&a, heard(&b, query(&b)));
	require_extensions(&a, &b, true);
}
