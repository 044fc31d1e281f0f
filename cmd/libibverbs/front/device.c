/* Devices, contexts, and what can be asked of them. */
#include <sys/param.h>
#include <time.h>

#include "front.h"

struct ibv_device **ibv_get_device_list(int *count)
{
	struct ibv_device **list = NULL;
	int found = 0, error = CALL(coreGetDeviceList, &list, &found);

	if (count)
		*count = found;
	return AS_POINTER(error, list);
}

void ibv_free_device_list(struct ibv_device **list)
{
	free(list);
}

const char *ibv_get_device_name(struct ibv_device *device)
{
	return device->name;
}

__be64 ibv_get_device_guid(struct ibv_device *device)
{
	return ((struct device *)device)->guid;
}

/* Programs would take an index to the kernel's RDMA netlink, which knows no such device. */
int ibv_get_device_index(struct ibv_device *device)
{
	return -1;
}

struct ibv_context *ibv_open_device(struct ibv_device *device)
{
	struct ibv_context *context = NULL;

	return AS_POINTER(device ? restore_headroom() ?: CALL(coreOpenDevice, device, &context)
				 : EINVAL,
			  context);
}

/* A closed context has no epoch. */
static bool is_inherited(struct ibv_context *context)
{
	return CHECK_OWN(context) == EBADF && HANDLE(context)->epoch;
}

int check_context(struct ibv_context *context)
{
	return is_inherited(context) ? CALL(coreReopenDevice, context) : CHECK_OWN(context);
}

int ibv_close_device(struct ibv_context *context)
{
	struct handle **left = NULL;

	/* A child that has made nothing in an inherited context has nothing to close. */
	if (is_inherited(context))
		return 0;
	if (as_code(CALL_ON(coreCloseDevice, context, &left)))
		return -1;
	for (struct handle **handle = left; *handle; handle++)
		abandon(*handle);
	free(left);
	return release(HANDLE(context));
}

/* Fills a struct whose size depends on the headers that the program was built with. */
static int copy_out(void *to, size_t room, const void *from, size_t size)
{
	memset(to, 0, room);
	memcpy(to, from, MIN(room, size));
	return 0;
}

static int query_device_ex(struct ibv_context *context,
			   const struct ibv_query_device_ex_input *input,
			   struct ibv_device_attr_ex *out, size_t size)
{
	struct ibv_device_attr_ex attr;

	if (input && input->comp_mask)
		return as_code(EINVAL);
	return as_code(CALL_ON(coreQueryDevice, context, &attr)
			       ?: copy_out(out, size, &attr, sizeof(attr)));
}

int ibv_query_device(struct ibv_context *context, struct ibv_device_attr *out)
{
	return query_device_ex(context, NULL, (struct ibv_device_attr_ex *)out, sizeof(*out));
}

static int query_port(struct ibv_context *context, uint8_t port, struct ibv_port_attr *out,
		      size_t size)
{
	struct ibv_port_attr attr;

	return as_code(CALL_ON(coreQueryPort, context, port, &attr)
			       ?: copy_out(out, size, &attr, sizeof(attr)));
}

int ibv_query_port(struct ibv_context *context, uint8_t port, struct _compat_ibv_port_attr *out)
{
	return query_port(context, port, (struct ibv_port_attr *)out,
			  offsetof(struct ibv_port_attr, port_cap_flags2));
}

/* In units of 100 Mbit/s: the nominal rate that ibv_query_port gives. */
int ibv_query_port_speed(struct ibv_context *context, uint32_t port, uint64_t *speed)
{
	struct ibv_port_attr attr;
	int error = CALL_ON(coreQueryPort, context, port, &attr);

	if (!error)
		*speed = ibv_rate_to_mbps(IBV_RATE_10_GBPS) / 100;
	return as_code(error);
}

int _ibv_query_gid_ex(struct ibv_context *context, uint32_t port, uint32_t index,
		      struct ibv_gid_entry *out, uint32_t flags, size_t size)
{
	if (flags || size < sizeof(*out))
		return as_code(EINVAL);
	return as_code(CALL_ON(coreQueryGID, context, port, index, out));
}

ssize_t _ibv_query_gid_table(struct ibv_context *context, struct ibv_gid_entry *out, size_t room,
			     uint32_t flags, size_t size)
{
	size_t count;

	if (flags || size != sizeof(*out))
		return -as_code(EINVAL);
	return -as_code(CALL_ON(coreQueryGIDTable, context, out, room, &count)) ?: (ssize_t)count;
}

/* The older calls give zeros for an empty entry. */
int ibv_query_gid(struct ibv_context *context, uint8_t port, int index, union ibv_gid *gid)
{
	struct ibv_gid_entry entry = {0};
	int error = CALL_ON(coreQueryGID, context, port, index, &entry);

	*gid = entry.gid;
	return as_status(error == ENODATA ? 0 : error);
}

int ibv_query_gid_type(struct ibv_context *context, uint8_t port, unsigned int index, int *type)
{
	enum {
		SYSFS_IB,
		SYSFS_ROCE_V2
	};
	union ibv_gid gid;

	*type = context && context->device->transport_type == IBV_TRANSPORT_IWARP ? SYSFS_IB
										  : SYSFS_ROCE_V2;
	return ibv_query_gid(context, port, index, &gid);
}

int ibv_query_pkey(struct ibv_context *context, uint8_t port, int index, __be16 *pkey)
{
	return as_status(CALL_ON(coreQueryPKey, context, port, index, pkey));
}

int ibv_get_pkey_index(struct ibv_context *context, uint8_t port, __be16 pkey)
{
	int index;

	return as_status(CALL_ON(coreFindPKey, context, port, pkey, &index)) ?: index;
}

/* The device's clock is the one that stamps completions. */
static int query_rt_values(struct ibv_context *context, struct ibv_values_ex *values)
{
	if (values->comp_mask & ~IBV_VALUES_MASK_RAW_CLOCK)
		return as_code(EINVAL);
	return clock_gettime(CLOCK_MONOTONIC, &values->raw_clock);
}

void install_device_ops(struct verbs_context *context)
{
	context->sz = sizeof(*context);
	context->context.abi_compat = __VERBS_ABI_IS_EXTENDED;
	context->context.num_comp_vectors = 1;
	context->context.ops._compat_query_device = ibv_query_device;
	context->context.ops._compat_query_port = ibv_query_port;
	context->query_device_ex = query_device_ex;
	context->query_port = query_port;
	context->query_rt_values = query_rt_values;
}
