/* ibv_alloc_dm. Its bytes are mapped in the process, so a copy needs no call to the core. */
#include "front.h"

/* Hardware copies whole words, and rdma-core's tests require that of every device. */
#define DM_WORD 4

static struct dm *private_of(struct ibv_dm *dm)
{
	return (struct dm *)dm;
}

static int check_copy(struct ibv_dm *dm, uint64_t offset, size_t length)
{
	if (CHECK(dm))
		return CHECK(dm);
	if (offset > private_of(dm)->length || length > private_of(dm)->length - offset)
		return EFAULT;
	return (offset | length) % DM_WORD ? EINVAL : 0;
}

static int copy_to_dm(struct ibv_dm *dm, uint64_t offset, const void *from, size_t length)
{
	int error = check_copy(dm, offset, length);

	if (!error)
		memcpy(private_of(dm)->bytes + offset, from, length);
	return as_code(error);
}

static int copy_from_dm(void *to, struct ibv_dm *dm, uint64_t offset, size_t length)
{
	int error = check_copy(dm, offset, length);

	if (!error)
		memcpy(to, private_of(dm)->bytes + offset, length);
	return as_code(error);
}

static struct ibv_dm *alloc_dm(struct ibv_context *context, struct ibv_alloc_dm_attr *attr)
{
	struct dm *dm = NULL;

	if (as_code(CREATE(coreAllocDM, context, attr, &dm)))
		return NULL;
	dm->public.memcpy_to_dm = copy_to_dm;
	dm->public.memcpy_from_dm = copy_from_dm;
	return &dm->public;
}

static int free_dm(struct ibv_dm *dm)
{
	return as_code(DESTROY(coreFreeDM, dm));
}

static struct ibv_mr *reg_dm_mr(struct ibv_pd *pd, struct ibv_dm *dm, uint64_t offset,
				size_t length, unsigned int access)
{
	int error = CHECK(dm) ?: CHECK_NUMBER(dm);
	struct ibv_mr *mr = NULL;

	return AS_POINTER(error ?: CREATE(coreRegisterDM, pd, dm, offset, length, access, &mr), mr);
}

void install_dm_ops(struct verbs_context *context)
{
	context->alloc_dm = alloc_dm;
	context->free_dm = free_dm;
	context->reg_dm_mr = reg_dm_mr;
}
