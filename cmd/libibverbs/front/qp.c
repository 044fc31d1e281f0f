/* Queue pairs, shared receive queues and address handles. */
#include "front.h"

static int check_parts(struct ibv_qp_init_attr_ex *attr)
{
	struct ibv_pd *pd = attr->comp_mask & IBV_QP_INIT_ATTR_PD ? attr->pd : NULL;

	if (attr->qp_type == IBV_QPT_XRC_RECV) /* programs leave its other fields unset */
		return attr->comp_mask & IBV_QP_INIT_ATTR_XRCD ? CHECK_PART(attr->xrcd) : 0;
	if (attr->qp_type == IBV_QPT_XRC_SEND)
		return CHECK_PART(pd) ?: CHECK_PART(attr->send_cq);
	return CHECK_PART(pd) ?: CHECK_PART(attr->send_cq) ?: CHECK_PART(attr->recv_cq) ?: CHECK_PART(attr->srq);
}

static struct ibv_qp *create_qp_ex(struct ibv_context *context, struct ibv_qp_init_attr_ex *attr)
{
	struct ibv_qp *qp = NULL;

	if (as_code(check_parts(attr) ?: CREATE(coreCreateQP, context, attr, &qp)))
		return NULL;
	qp->qp_context = attr->qp_context;
	if (attr->comp_mask & IBV_QP_INIT_ATTR_SEND_OPS_FLAGS && add_builder(qp, &attr->cap)) {
		ibv_destroy_qp(qp);
		return AS_POINTER(ENOMEM, NULL);
	}
	return qp;
}

struct ibv_qp *ibv_create_qp(struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex extended = {0};
	struct ibv_qp *qp;

	memcpy(&extended, attr, sizeof(*attr));
	extended.comp_mask = IBV_QP_INIT_ATTR_PD;
	extended.pd = pd;
	qp = create_qp_ex(pd->context, &extended);
	attr->cap = extended.cap;
	return qp;
}

int ibv_destroy_qp(struct ibv_qp *qp)
{
	return as_code(DESTROY(coreDestroyQP, qp));
}

int ibv_modify_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	return as_code(CALL_ON(coreModifyQP, qp, attr, mask));
}

/* The pacer has no use for the hints about bursts and packet sizes. */
static int modify_qp_rate_limit(struct ibv_qp *qp, struct ibv_qp_rate_limit_attr *attr)
{
	return as_code(attr->comp_mask ? EINVAL : CALL_ON(coreLimitRate, qp, attr->rate_limit));
}

int ibv_query_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	return as_code(CALL_ON(coreQueryECE, qp, ece));
}

int ibv_set_ece(struct ibv_qp *qp, struct ibv_ece *ece)
{
	return as_code(CALL_ON(coreSetECE, qp, ece));
}

int ibv_query_qp(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask,
		 struct ibv_qp_init_attr *init)
{
	int signal_all, error = CALL_ON(coreQueryQP, qp, attr, &signal_all);

	if (!error)
		*init = (struct ibv_qp_init_attr){qp->qp_context, qp->send_cq, qp->recv_cq, qp->srq,
						  attr->cap,	  qp->qp_type, signal_all};
	return as_code(error);
}

/* Only a message's last byte is sure to land after the others. */
int ibv_query_qp_data_in_order(struct ibv_qp *qp, enum ibv_wr_opcode opcode, uint32_t flags)
{
	return 0;
}

#define POST(name, queue, wr, bad, ...)                                                            \
	({                                                                                         \
		int taken = 0, error = CALL_DIRECT(name, queue, wr, &taken, ##__VA_ARGS__);        \
		if (error && bad)                                                                  \
			for (*bad = wr; taken > 0; taken--)                                        \
				*bad = (*bad)->next;                                               \
		as_code(error);                                                                    \
	})

static int post_send(struct ibv_qp *qp, struct ibv_send_wr *wr, struct ibv_send_wr **bad)
{
	return POST(corePostSend, qp, wr, bad, false);
}

static int post_recv(struct ibv_qp *qp, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(corePostRecv, qp, wr, bad);
}

static int post_srq_recv(struct ibv_srq *srq, struct ibv_recv_wr *wr, struct ibv_recv_wr **bad)
{
	return POST(corePostSRQRecv, srq, wr, bad);
}

int ibv_attach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return as_code(CALL_ON(coreAttachGroup, qp, (union ibv_gid *)gid));
}

int ibv_detach_mcast(struct ibv_qp *qp, const union ibv_gid *gid, uint16_t lid)
{
	return as_code(CALL_ON(coreDetachGroup, qp, (union ibv_gid *)gid));
}

static struct ibv_srq *create_srq_ex(struct ibv_context *context, struct ibv_srq_init_attr_ex *attr)
{
	struct ibv_pd *pd = attr->comp_mask & IBV_SRQ_INIT_ATTR_PD ? attr->pd : NULL;
	struct ibv_xrcd *xrcd = attr->comp_mask & IBV_SRQ_INIT_ATTR_XRCD ? attr->xrcd : NULL;
	struct ibv_cq *cq = attr->comp_mask & IBV_SRQ_INIT_ATTR_CQ ? attr->cq : NULL;
	struct ibv_srq *srq = NULL;

	if (as_code(CHECK_PART(pd) ?: CHECK_PART(xrcd) ?: CHECK_PART(cq) ?: CREATE(coreCreateSRQ, context, attr, &srq)))
		return NULL;
	srq->srq_context = attr->srq_context;
	return srq;
}

struct ibv_srq *ibv_create_srq(struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct ibv_srq_init_attr_ex extended = {
		.srq_context = attr->srq_context,
		.attr = attr->attr,
		.comp_mask = IBV_SRQ_INIT_ATTR_PD,
		.pd = pd,
	};
	struct ibv_srq *srq = create_srq_ex(pd->context, &extended);

	attr->attr = extended.attr;
	return srq;
}

int ibv_destroy_srq(struct ibv_srq *srq)
{
	return as_code(DESTROY(coreDestroySRQ, srq));
}

int ibv_modify_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr, int mask)
{
	return as_code(CREATE(coreModifySRQ, srq, attr, mask));
}

int ibv_query_srq(struct ibv_srq *srq, struct ibv_srq_attr *attr)
{
	return as_code(CALL_ON(coreQuerySRQ, srq, attr));
}

static int get_srq_num(struct ibv_srq *srq, uint32_t *number)
{
	*number = HANDLE(srq)->number;
	return 0;
}

struct ibv_ah *ibv_create_ah(struct ibv_pd *pd, struct ibv_ah_attr *attr)
{
	struct ibv_ah *ah = NULL;

	return AS_POINTER(CREATE(coreCreateAH, pd, attr, &ah), ah);
}

int ibv_destroy_ah(struct ibv_ah *ah)
{
	return as_code(DESTROY(coreDestroyAH, ah));
}

int ibv_init_ah_from_wc(struct ibv_context *context, uint8_t port, struct ibv_wc *wc,
			struct ibv_grh *grh, struct ibv_ah_attr *attr)
{
	return as_status(CALL_ON(coreReplyVector, context, port, wc, grh, attr));
}

struct ibv_ah *ibv_create_ah_from_wc(struct ibv_pd *pd, struct ibv_wc *wc, struct ibv_grh *grh,
				     uint8_t port)
{
	struct ibv_ah_attr attr;

	if (ibv_init_ah_from_wc(pd->context, port, wc, grh, &attr))
		return NULL;
	return ibv_create_ah(pd, &attr);
}

void install_qp_ops(struct verbs_context *context)
{
	context->create_qp_ex = create_qp_ex;
	context->modify_qp_rate_limit = modify_qp_rate_limit;
	context->create_srq_ex = create_srq_ex;
	context->get_srq_num = get_srq_num;
	context->context.ops.post_send = post_send;
	context->context.ops.post_recv = post_recv;
	context->context.ops.post_srq_recv = post_srq_recv;
}
