/* Domains, memory regions and windows. */
#include "front.h"

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
	struct ibv_pd *pd = NULL;

	return AS_POINTER(CREATE(coreAllocPD, context, &pd), pd);
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
	return as_code(DESTROY(coreDeallocPD, pd));
}

static struct ibv_pd *alloc_parent_domain(struct ibv_context *context,
					  struct ibv_parent_domain_init_attr *attr)
{
	int error = CHECK_PART(attr->pd) ?: CHECK_PART(attr->td);
	struct ibv_pd *pd = NULL;

	return AS_POINTER(error ?: CREATE(coreAllocParentDomain, context, attr, &pd), pd);
}

static struct ibv_td *alloc_td(struct ibv_context *context, struct ibv_td_init_attr *attr)
{
	struct ibv_td *td = NULL;

	return AS_POINTER(attr->comp_mask ? EINVAL : CREATE(coreAllocTD, context, &td), td);
}

static int dealloc_td(struct ibv_td *td)
{
	return as_code(DESTROY(coreDeallocTD, td));
}

static struct ibv_xrcd *open_xrcd(struct ibv_context *context, struct ibv_xrcd_init_attr *attr)
{
	struct ibv_xrcd *xrcd = NULL;

	return AS_POINTER(CREATE(coreOpenXRCD, context, attr, &xrcd), xrcd);
}

static int close_xrcd(struct ibv_xrcd *xrcd)
{
	return as_code(DESTROY(coreCloseXRCD, xrcd));
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned int access)
{
	struct ibv_mr *mr = NULL;

	return AS_POINTER(CREATE(coreRegisterMR, pd, (uintptr_t)addr, length, iova, access, &mr),
			  mr);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
			       int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, iova, access);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
	return ibv_reg_mr_iova2(pd, addr, length, (uintptr_t)addr, access);
}

/* xroce_alloc_mr, in include/xroce.h, finds this by name. */
struct ibv_mr *xroce_alloc_mr_1(struct ibv_pd *pd, size_t length, unsigned int access)
{
	struct ibv_mr *mr = NULL;

	return AS_POINTER(CREATE(coreAllocMR, pd, length, access, &mr), mr);
}

/* A failure always leaves the MR as it was, which is what ERR_INPUT promises. */
int ibv_rereg_mr(struct ibv_mr *mr, int changes, struct ibv_pd *pd, void *addr, size_t length,
		 int access)
{
	int error = changes & IBV_REREG_MR_CHANGE_PD ? CHECK(pd) ?: CHECK_NUMBER(pd) : 0;

	if (changes & ~IBV_REREG_MR_FLAGS_SUPPORTED ||
	    (changes & IBV_REREG_MR_CHANGE_TRANSLATION && (!addr || !length)) ||
	    (access && !(changes & IBV_REREG_MR_CHANGE_ACCESS)))
		error = EINVAL;
	if (!error)
		error = CALL_ON(coreReregisterMR, mr, changes, pd, (uintptr_t)addr, length, access);
	return as_code(error) ? IBV_REREG_MR_ERR_INPUT : 0;
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
	return as_code(DESTROY(coreDeregisterMR, mr));
}

static int advise_mr(struct ibv_pd *pd, enum ibv_advise_mr_advice advice, uint32_t flags,
		     struct ibv_sge *list, uint32_t count)
{
	return as_code(CALL_ON(coreAdviseMR, pd, advice, flags, list, count));
}

static struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
	struct ibv_mw *mw = NULL;

	return AS_POINTER(CREATE(coreAllocMW, pd, type, &mw), mw);
}

static int dealloc_mw(struct ibv_mw *mw)
{
	return as_code(DESTROY(coreDeallocMW, mw));
}

static int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
	struct ibv_send_wr *bad, wr = {
					 .wr_id = bind->wr_id,
					 .opcode = IBV_WR_BIND_MW,
					 .send_flags = bind->send_flags,
					 .bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info},
				 };

	return ibv_post_send(qp, &wr, &bad);
}

/* No page is pinned, so copy-on-write after a fork cannot part an MR from its memory. */
int ibv_fork_init(void)
{
	return 0;
}

enum ibv_fork_status ibv_is_fork_initialized(void)
{
	return IBV_FORK_UNNEEDED;
}

int ibv_dontfork_range(void *base, size_t size)
{
	return 0;
}

int ibv_dofork_range(void *base, size_t size)
{
	return 0;
}

void install_memory_ops(struct verbs_context *context)
{
	context->alloc_parent_domain = alloc_parent_domain;
	context->alloc_td = alloc_td;
	context->dealloc_td = dealloc_td;
	context->advise_mr = advise_mr;
	context->open_xrcd = open_xrcd;
	context->close_xrcd = close_xrcd;
	context->context.ops.alloc_mw = alloc_mw;
	context->context.ops.dealloc_mw = dealloc_mw;
	context->context.ops.bind_mw = bind_mw;
}
