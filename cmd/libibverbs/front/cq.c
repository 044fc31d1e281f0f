/* Completion queues, plain and extended. */
#include <time.h>

#include "front.h"

struct ibv_cq *ibv_create_cq(struct ibv_context *context, int depth, void *cq_context,
			     struct ibv_comp_channel *channel, int vector)
{
	struct ibv_cq *cq = NULL;

	if (as_code(CHECK_PART(channel)
			    ?: CREATE(coreCreateCQ, context, depth, channel, vector, &cq)))
		return NULL;
	cq->cq_context = cq_context;
	return cq;
}

int ibv_resize_cq(struct ibv_cq *cq, int depth)
{
	return as_code(CREATE(coreResizeCQ, cq, depth));
}

int ibv_destroy_cq(struct ibv_cq *cq)
{
	return as_code(DESTROY(coreDestroyCQ, cq));
}

static int poll_cq(struct ibv_cq *cq, int room, struct ibv_wc *wcs)
{
	int count = 0;
	int64_t time;

	return -as_code(CALL_DIRECT(corePollCQ, cq, room, wcs, &count, &time)) ?: count;
}

static int req_notify_cq(struct ibv_cq *cq, int solicited_only)
{
	return as_code(CALL_DIRECT(coreNotifyCQ, cq, solicited_only));
}

/*
 * The completion that an extended CQ shows. It takes one at a time, since any
 * that it took ahead would be lost to ibv_poll_cq and to the CQ's depth.
 */
struct cursor {
	struct ibv_wc wc;
	int64_t time;
};

static struct cursor *cursor_of(struct ibv_cq_ex *cq)
{
	return HANDLE(cq)->extension;
}

static int next_poll(struct ibv_cq_ex *cq)
{
	struct cursor *cursor = cursor_of(cq);
	int count = 0;
	int error =
		CALL_DIRECT(corePollCQ, ibv_cq_ex_to_cq(cq), 1, &cursor->wc, &count, &cursor->time);

	if (!count)
		return error ?: ENOENT;
	cq->status = cursor->wc.status;
	cq->wr_id = cursor->wc.wr_id;
	return 0;
}

static void end_poll(struct ibv_cq_ex *cq)
{
	pthread_mutex_unlock(&cq->mutex);
}

static int start_poll(struct ibv_cq_ex *cq, struct ibv_poll_cq_attr *attr)
{
	int error;

	if (attr && attr->comp_mask)
		return EINVAL;
	pthread_mutex_lock(&cq->mutex);
	error = next_poll(cq);
	if (error)
		end_poll(cq);
	return error;
}

#define READER(type, name, field)                                                                  \
	static type name(struct ibv_cq_ex *cq)                                                     \
	{                                                                                          \
		return cursor_of(cq)->field;                                                       \
	}

READER(enum ibv_wc_opcode, read_opcode, wc.opcode)
READER(uint32_t, read_vendor_err, wc.vendor_err)
READER(uint32_t, read_byte_len, wc.byte_len)
READER(__be32, read_imm_data, wc.imm_data)
READER(uint32_t, read_qp_num, wc.qp_num)
READER(uint32_t, read_src_qp, wc.src_qp)
READER(unsigned int, read_wc_flags, wc.wc_flags)
READER(uint32_t, read_slid, wc.slid)
READER(uint8_t, read_sl, wc.sl)
READER(uint8_t, read_dlid_path_bits, wc.dlid_path_bits)
READER(uint64_t, read_completion_ts, time)

static int64_t nanoseconds(clockid_t clock)
{
	struct timespec now;

	clock_gettime(clock, &now);
	return now.tv_sec * 1000000000 + now.tv_nsec;
}

static uint64_t read_completion_wallclock_ns(struct ibv_cq_ex *cq)
{
	return cursor_of(cq)->time - nanoseconds(CLOCK_MONOTONIC) + nanoseconds(CLOCK_REALTIME);
}

static struct ibv_cq_ex *create_cq_ex(struct ibv_context *context, struct ibv_cq_init_attr_ex *attr)
{
	const uint64_t fields = IBV_WC_STANDARD_FLAGS | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP |
				IBV_WC_EX_WITH_COMPLETION_TIMESTAMP_WALLCLOCK;
	uint32_t flags = attr->comp_mask & IBV_CQ_INIT_ATTR_MASK_FLAGS ? attr->flags : 0;
	struct cursor *cursor;
	struct ibv_cq_ex *cq;

	if (attr->wc_flags & ~fields ||
	    attr->comp_mask & ~(IBV_CQ_INIT_ATTR_MASK_FLAGS | IBV_CQ_INIT_ATTR_MASK_PD) ||
	    flags & ~IBV_CREATE_CQ_ATTR_SINGLE_THREADED)
		return AS_POINTER(EOPNOTSUPP, NULL);
	cursor = calloc(1, sizeof(*cursor));
	if (!cursor)
		return NULL;
	cq = (struct ibv_cq_ex *)ibv_create_cq(context, attr->cqe, attr->cq_context, attr->channel,
					       attr->comp_vector);
	if (!cq) {
		free(cursor);
		return NULL;
	}
	HANDLE(cq)->extension = cursor;
	cq->start_poll = start_poll;
	cq->next_poll = next_poll;
	cq->end_poll = end_poll;
	cq->read_opcode = read_opcode;
	cq->read_vendor_err = read_vendor_err;
	cq->read_byte_len = read_byte_len;
	cq->read_imm_data = read_imm_data;
	cq->read_qp_num = read_qp_num;
	cq->read_src_qp = read_src_qp;
	cq->read_wc_flags = read_wc_flags;
	cq->read_slid = read_slid;
	cq->read_sl = read_sl;
	cq->read_dlid_path_bits = read_dlid_path_bits;
	cq->read_completion_ts = read_completion_ts;
	cq->read_completion_wallclock_ns = read_completion_wallclock_ns;
	return cq;
}

void install_cq_ops(struct verbs_context *context)
{
	context->create_cq_ex = create_cq_ex;
	context->context.ops.poll_cq = poll_cq;
	context->context.ops.req_notify_cq = req_notify_cq;
}
