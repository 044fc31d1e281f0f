/* The calls of librdmacm that make an ID's queues for it. */
#include "front.h"

/* Returns 0 or an errno. The program may have made the CQ, and the ID then has none. */
static int provide_cq(struct rdma_cm_id *id, uint32_t depth, struct ibv_comp_channel **channel,
		      struct ibv_cq **own, struct ibv_cq **used)
{
	if (*used)
		return *own && *own != *used ? EINVAL : 0;
	if (!*channel && !(*channel = ibv_create_comp_channel(id->verbs)))
		return errno;
	if (!*own && !(*own = ibv_create_cq(id->verbs, depth ?: 1, id, *channel, 0)))
		return errno;
	*used = *own;
	return 0;
}

/* A CQ that the ID's other queue still uses is refused, and stays. */
static void destroy_cq(struct ibv_comp_channel **channel, struct ibv_cq **cq)
{
	if (*cq && ibv_destroy_cq(*cq) == 0)
		*cq = NULL;
	if (*channel && !*cq && ibv_destroy_comp_channel(*channel) == 0)
		*channel = NULL;
}

static void destroy_cqs(struct rdma_cm_id *id)
{
	destroy_cq(&id->send_cq_channel, &id->send_cq);
	destroy_cq(&id->recv_cq_channel, &id->recv_cq);
}

/* Defaults the PD to the ID's own. Returns 0 or an errno. */
static int choose_pd(struct rdma_cm_id *id, bool given, struct ibv_pd **pd)
{
	if (!given || !*pd)
		*pd = id->pd;
	return *pd && (*pd)->context == id->verbs ? 0 : EINVAL;
}

/* Defaults the XRC domain to the device's own. Returns 0 or an errno. */
static int choose_xrcd(struct rdma_cm_id *id, bool given, struct ibv_xrcd **xrcd)
{
	if (given && *xrcd)
		return 0;
	*xrcd = NULL;
	return CALL_ON(coreGetSharedXRCD, id->verbs, xrcd);
}

int rdma_create_qp_ex(struct rdma_cm_id *id, struct ibv_qp_init_attr_ex *attr)
{
	bool sends = attr->qp_type != IBV_QPT_XRC_RECV;
	bool receives = sends && attr->qp_type != IBV_QPT_XRC_SEND;
	struct ibv_qp_init_attr_ex full;
	struct ibv_srq_attr shared = {0};
	int error;

	if (as_code(CHECK(id)
			    ?: id->qp ? EINVAL
				      : 0) ||
	    as_code(choose_pd(id, attr->comp_mask & IBV_QP_INIT_ATTR_PD, &attr->pd)))
		return -1;
	attr->comp_mask |= IBV_QP_INIT_ATTR_PD;
	if (!sends) {
		if (as_code(choose_xrcd(id, attr->comp_mask & IBV_QP_INIT_ATTR_XRCD, &attr->xrcd)))
			return -1;
		attr->comp_mask |= IBV_QP_INIT_ATTR_XRCD;
	}
	if (receives && !attr->srq)
		attr->srq = id->srq;
	error = receives && attr->srq ? ibv_query_srq(attr->srq, &shared) : 0;
	full = *attr;
	if (!error && sends)
		error = provide_cq(id, full.cap.max_send_wr, &id->send_cq_channel, &id->send_cq,
				   &full.send_cq);
	if (!error && receives)
		error = provide_cq(id, shared.max_wr ?: full.cap.max_recv_wr, &id->recv_cq_channel,
				   &id->recv_cq, &full.recv_cq);
	if (!error)
		error = (id->qp = ibv_create_qp_ex(id->verbs, &full)) ? CALL(coreAdoptQP, id)
								      : errno;
	if (error) {
		rdma_destroy_qp(id);
		return as_status(error);
	}
	*attr = full;
	id->pd = full.pd;
	return 0;
}

int rdma_create_qp(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_qp_init_attr *attr)
{
	struct ibv_qp_init_attr_ex extended = {0};
	int status;

	memcpy(&extended, attr, sizeof(*attr));
	extended.comp_mask = IBV_QP_INIT_ATTR_PD;
	extended.pd = pd;
	status = rdma_create_qp_ex(id, &extended);
	memcpy(attr, &extended, sizeof(*attr));
	return status;
}

void rdma_destroy_qp(struct rdma_cm_id *id)
{
	struct ibv_qp *qp = id->qp;

	id->qp = NULL;
	CALL_ON(coreAdoptQP, id);
	if (qp)
		ibv_destroy_qp(qp);
	destroy_cqs(id);
}

int rdma_create_srq_ex(struct rdma_cm_id *id, struct ibv_srq_init_attr_ex *attr)
{
	bool xrc = attr->comp_mask & IBV_SRQ_INIT_ATTR_TYPE && attr->srq_type == IBV_SRQT_XRC;
	int error = 0;

	if (as_code(CHECK(id)
			    ?: id->srq ? EINVAL
				       : 0) ||
	    as_code(choose_pd(id, attr->comp_mask & IBV_SRQ_INIT_ATTR_PD, &attr->pd)))
		return -1;
	attr->comp_mask |= IBV_SRQ_INIT_ATTR_PD;
	if (xrc) {
		if (!(attr->comp_mask & IBV_SRQ_INIT_ATTR_CQ))
			attr->cq = NULL;
		if (as_code(choose_xrcd(id, attr->comp_mask & IBV_SRQ_INIT_ATTR_XRCD, &attr->xrcd)))
			return -1;
		attr->comp_mask |= IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_XRCD;
		error = provide_cq(id, attr->attr.max_wr, &id->recv_cq_channel, &id->recv_cq,
				   &attr->cq);
	}
	if (!error && !(id->srq = ibv_create_srq_ex(id->verbs, attr)))
		error = errno;
	if (error)
		destroy_cqs(id);
	else
		id->pd = attr->pd;
	return as_status(error);
}

int rdma_create_srq(struct rdma_cm_id *id, struct ibv_pd *pd, struct ibv_srq_init_attr *attr)
{
	struct ibv_srq_init_attr_ex extended = {
		.srq_context = attr->srq_context,
		.attr = attr->attr,
		.comp_mask = IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_TYPE,
		.srq_type = id->qp_type == IBV_QPT_XRC_RECV ? IBV_SRQT_XRC : IBV_SRQT_BASIC,
		.pd = pd,
	};
	int status = rdma_create_srq_ex(id, &extended);

	attr->attr = extended.attr;
	return status;
}

void rdma_destroy_srq(struct rdma_cm_id *id)
{
	if (id->srq && ibv_destroy_srq(id->srq) == 0)
		id->srq = NULL;
	destroy_cqs(id);
}

static int set_up(struct rdma_cm_id *id, struct rdma_addrinfo *info, struct ibv_pd *pd,
		  struct ibv_qp_init_attr *attr)
{
	enum {
		TIMEOUT_MS = 2000
	};
	struct cm_id *own = (struct cm_id *)id;

	if (attr)
		attr->qp_type = id->qp_type;
	if (!(info->ai_flags & RAI_PASSIVE))
		return rdma_resolve_addr(id, info->ai_src_addr, info->ai_dst_addr, TIMEOUT_MS) ||
		       rdma_resolve_route(id, TIMEOUT_MS) || (attr && rdma_create_qp(id, pd, attr));
	id->pd = pd;
	own->makes_qps = attr;
	if (attr)
		own->qp_attr = *attr;
	return rdma_bind_addr(id, info->ai_src_addr);
}

int rdma_create_ep(struct rdma_cm_id **out, struct rdma_addrinfo *info, struct ibv_pd *pd,
		   struct ibv_qp_init_attr *attr)
{
	struct rdma_cm_id *id;
	int error;

	if (create_id(NULL, &id, NULL, info->ai_port_space, info->ai_qp_type))
		return -1;
	if (set_up(id, info, pd, attr)) {
		error = errno;
		rdma_destroy_ep(id);
		return as_status(error);
	}
	*out = id;
	return 0;
}

void rdma_destroy_ep(struct rdma_cm_id *id)
{
	rdma_destroy_qp(id);
	rdma_destroy_srq(id);
	rdma_destroy_id(id);
}
