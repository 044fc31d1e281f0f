/* The ibv_wr_* calls, which build a list to post at once. */
#include "front.h"

/* The QP's mutex guards a builder from ibv_wr_start to its end. */
struct builder {
	struct ibv_qp_cap cap;
	uint32_t count;
	/* The first failure, which ibv_wr_complete reports. */
	int error;
	/* Each request has room for cap.max_send_sge and cap.max_inline_data. */
	struct ibv_sge *sges;
	char *inline_data;
	/* One more than the queue holds, to take what is built after a failure. */
	struct ibv_send_wr wrs[];
};

static struct builder *builder_of(struct ibv_qp_ex *qp)
{
	return HANDLE(qp)->extension;
}

static void fail(struct builder *builder, int error)
{
	builder->error = builder->error ?: error;
}

static struct ibv_send_wr *begin(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode)
{
	struct builder *builder = builder_of(qp);
	size_t slot = builder->count;

	if (slot == builder->cap.max_send_wr)
		fail(builder, ENOMEM);
	else
		builder->count++;
	builder->wrs[slot] = (struct ibv_send_wr){
		.wr_id = qp->wr_id,
		.next = &builder->wrs[slot + 1],
		.sg_list = &builder->sges[slot * builder->cap.max_send_sge],
		.opcode = opcode,
		.send_flags = qp->wr_flags & ~IBV_SEND_INLINE,
	};
	return &builder->wrs[slot];
}

/* Returns the request that a setter applies to. */
static struct ibv_send_wr *latest(struct builder *builder)
{
	if (!builder->count)
		fail(builder, EINVAL);
	return &builder->wrs[builder->error ? builder->cap.max_send_wr : builder->count - 1];
}

static struct ibv_send_wr *begin_rdma(struct ibv_qp_ex *qp, enum ibv_wr_opcode opcode,
				      uint32_t rkey, uint64_t addr)
{
	struct ibv_send_wr *wr = begin(qp, opcode);

	wr->wr.rdma = (wr_rdma){addr, rkey};
	return wr;
}

static void set_sge_list(struct ibv_qp_ex *qp, size_t count, const struct ibv_sge *list)
{
	struct builder *builder = builder_of(qp);
	struct ibv_send_wr *wr = latest(builder);

	if (count > builder->cap.max_send_sge)
		fail(builder, EINVAL);
	if (builder->error)
		return;
	memcpy(wr->sg_list, list, count * sizeof(*list));
	wr->num_sge = count;
}

static void set_sge(struct ibv_qp_ex *qp, uint32_t lkey, uint64_t addr, uint32_t length)
{
	set_sge_list(qp, 1, &(struct ibv_sge){addr, length, lkey});
}

/* The program may reuse the bytes at once, before the list is posted. */
static void set_inline_data_list(struct ibv_qp_ex *qp, size_t count,
				 const struct ibv_data_buf *list)
{
	struct builder *builder = builder_of(qp);
	struct ibv_send_wr *wr = latest(builder);
	size_t room = builder->cap.max_inline_data, length = 0;
	char *data = builder->inline_data + (wr - builder->wrs) * room;

	for (size_t i = 0; i < count; length += list[i++].length) {
		if (list[i].length > room - length) {
			fail(builder, EINVAL);
			return;
		}
		memcpy(data + length, list[i].addr, list[i].length);
	}
	wr->send_flags |= IBV_SEND_INLINE;
	set_sge(qp, 0, (uintptr_t)data, length);
}

static void set_inline_data(struct ibv_qp_ex *qp, void *addr, size_t length)
{
	set_inline_data_list(qp, 1, &(struct ibv_data_buf){addr, length});
}

static void set_ud_addr(struct ibv_qp_ex *qp, struct ibv_ah *ah, uint32_t qpn, uint32_t qkey)
{
	latest(builder_of(qp))->wr.ud = (wr_ud){ah, qpn, qkey};
}

static void set_xrc_srqn(struct ibv_qp_ex *qp, uint32_t srqn)
{
	latest(builder_of(qp))->qp_type.xrc.remote_srqn = srqn;
}

static void plain_send(struct ibv_qp_ex *qp)
{
	begin(qp, IBV_WR_SEND);
}

static void send_imm(struct ibv_qp_ex *qp, __be32 imm)
{
	begin(qp, IBV_WR_SEND_WITH_IMM)->imm_data = imm;
}

static void send_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	begin(qp, IBV_WR_SEND_WITH_INV)->invalidate_rkey = rkey;
}

static void send_tso(struct ibv_qp_ex *qp, void *header, uint16_t header_size, uint16_t mss)
{
	fail(builder_of(qp), EOPNOTSUPP);
}

static void rdma_read(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	begin_rdma(qp, IBV_WR_RDMA_READ, rkey, addr);
}

static void rdma_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr)
{
	begin_rdma(qp, IBV_WR_RDMA_WRITE, rkey, addr);
}

static void rdma_write_imm(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, __be32 imm)
{
	begin_rdma(qp, IBV_WR_RDMA_WRITE_WITH_IMM, rkey, addr)->imm_data = imm;
}

static void atomic_write(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, const void *word)
{
	begin_rdma(qp, IBV_WR_ATOMIC_WRITE, rkey, addr);
	set_inline_data(qp, (void *)word, sizeof(uint64_t));
}

static void compare_swap(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t compare,
			 uint64_t swap)
{
	begin(qp, IBV_WR_ATOMIC_CMP_AND_SWP)->wr.atomic = (wr_atomic){addr, compare, swap, rkey};
}

static void fetch_add(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, uint64_t add)
{
	begin(qp, IBV_WR_ATOMIC_FETCH_AND_ADD)->wr.atomic = (wr_atomic){addr, add, 0, rkey};
}

static void bind_mw(struct ibv_qp_ex *qp, struct ibv_mw *mw, uint32_t rkey,
		    const struct ibv_mw_bind_info *info)
{
	begin(qp, IBV_WR_BIND_MW)->bind_mw = (wr_bind){mw, rkey, *info};
}

static void local_inv(struct ibv_qp_ex *qp, uint32_t rkey)
{
	begin(qp, IBV_WR_LOCAL_INV)->invalidate_rkey = rkey;
}

static void flush(struct ibv_qp_ex *qp, uint32_t rkey, uint64_t addr, size_t length,
		  uint8_t placement, uint8_t selectivity)
{
	wr_flush request = {addr, length, rkey, placement, selectivity};

	memcpy(&begin(qp, (enum ibv_wr_opcode)WR_FLUSH)->wr, &request, sizeof(request));
}

static void start(struct ibv_qp_ex *qp)
{
	pthread_mutex_lock(&qp->qp_base.mutex);
	builder_of(qp)->count = 0;
	builder_of(qp)->error = 0;
}

static void finish(struct ibv_qp_ex *qp)
{
	pthread_mutex_unlock(&qp->qp_base.mutex);
}

static int complete(struct ibv_qp_ex *qp)
{
	struct builder *builder = builder_of(qp);
	int error = builder->error, taken = 0;

	if (!error && builder->count) {
		builder->wrs[builder->count - 1].next = NULL;
		error = CALL_DIRECT(corePostSend, &qp->qp_base, builder->wrs, &taken, true);
	}
	finish(qp);
	return as_code(error);
}

int add_builder(struct ibv_qp *qp, const struct ibv_qp_cap *cap)
{
	union qp_storage *storage = (union qp_storage *)qp;
	struct ibv_qp_ex *ex = &storage->ex;
	size_t slots = cap->max_send_wr + 1;
	size_t each = sizeof(struct ibv_send_wr) + cap->max_send_sge * sizeof(struct ibv_sge) +
		      cap->max_inline_data;
	struct builder *builder = calloc(1, sizeof(*builder) + slots * each);

	if (!builder)
		return ENOMEM;
	builder->cap = *cap;
	builder->sges = (struct ibv_sge *)&builder->wrs[slots];
	builder->inline_data = (char *)&builder->sges[slots * cap->max_send_sge];
	HANDLE(qp)->extension = builder;

	ex->wr_start = start;
	ex->wr_complete = complete;
	ex->wr_abort = finish;
	ex->wr_send = plain_send;
	ex->wr_send_imm = send_imm;
	ex->wr_send_inv = send_inv;
	ex->wr_send_tso = send_tso;
	ex->wr_rdma_read = rdma_read;
	ex->wr_rdma_write = rdma_write;
	ex->wr_rdma_write_imm = rdma_write_imm;
	ex->wr_atomic_write = atomic_write;
	ex->wr_atomic_cmp_swp = compare_swap;
	ex->wr_atomic_fetch_add = fetch_add;
	ex->wr_bind_mw = bind_mw;
	ex->wr_local_inv = local_inv;
	ex->wr_set_sge = set_sge;
	ex->wr_set_sge_list = set_sge_list;
	ex->wr_set_inline_data = set_inline_data;
	ex->wr_set_inline_data_list = set_inline_data_list;
	ex->wr_set_ud_addr = set_ud_addr;
	ex->wr_set_xrc_srqn = set_xrc_srqn;
	storage->wr_flush = flush;
	return 0;
}

struct ibv_qp_ex *ibv_qp_to_qp_ex(struct ibv_qp *qp)
{
	return HANDLE(qp)->extension ? (struct ibv_qp_ex *)qp : NULL;
}
