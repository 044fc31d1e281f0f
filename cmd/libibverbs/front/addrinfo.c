/* rdma_getaddrinfo. RoCE's addresses are IP's, so the C library does the work. */
#include <netdb.h>

#include "front.h"

/* Programs copy these structs and swap their addresses, so each part is allocated apart. */
static bool copy_address(struct sockaddr **to, socklen_t *to_length, const struct sockaddr *from,
			 socklen_t length)
{
	if (*to || !from || !length)
		return true;
	*to = malloc(length);
	if (*to)
		memcpy(*to, from, length);
	*to_length = length;
	return *to;
}

static void choose_service(struct rdma_addrinfo *info)
{
	if (!info->ai_qp_type)
		info->ai_qp_type =
			info->ai_port_space == RDMA_PS_UDP || info->ai_port_space == RDMA_PS_IPOIB
				? IBV_QPT_UD
				: IBV_QPT_RC;
	if (!info->ai_port_space)
		info->ai_port_space = info->ai_qp_type == IBV_QPT_UD ? RDMA_PS_UDP : RDMA_PS_TCP;
}

static int look_up(const char *node, const char *service, struct rdma_addrinfo *info)
{
	bool passive = info->ai_flags & RAI_PASSIVE, copied;
	struct addrinfo *found,
		hints = {
			.ai_flags = (passive ? AI_PASSIVE : 0) |
				    (info->ai_flags & RAI_NUMERICHOST ? AI_NUMERICHOST : 0),
			.ai_family = info->ai_family,
			.ai_socktype = info->ai_qp_type == IBV_QPT_UD ? SOCK_DGRAM : SOCK_STREAM,
		};
	int error = getaddrinfo(node, service, &hints, &found);

	if (error)
		return error;
	info->ai_family = found->ai_family;
	copied = copy_address(passive ? &info->ai_src_addr : &info->ai_dst_addr,
			      passive ? &info->ai_src_len : &info->ai_dst_len, found->ai_addr,
			      found->ai_addrlen);
	freeaddrinfo(found);
	return copied ? 0 : EAI_MEMORY;
}

int rdma_getaddrinfo(const char *node, const char *service, const struct rdma_addrinfo *hints,
		     struct rdma_addrinfo **out)
{
	static const struct rdma_addrinfo no_hints;
	struct rdma_addrinfo *info;
	int error;

	if (!node && !service && !hints)
		return as_status(EINVAL);
	hints = hints ?: &no_hints;
	info = malloc(sizeof(*info));
	if (!info)
		return EAI_MEMORY;
	*info = (struct rdma_addrinfo){hints->ai_flags, hints->ai_family, hints->ai_qp_type,
				       hints->ai_port_space};
	choose_service(info);
	error = node || service ? look_up(node, service, info) : 0;
	if (!error && !(copy_address(&info->ai_src_addr, &info->ai_src_len, hints->ai_src_addr,
				     hints->ai_src_len) &&
			copy_address(&info->ai_dst_addr, &info->ai_dst_len, hints->ai_dst_addr,
				     hints->ai_dst_len)))
		error = EAI_MEMORY;
	if (error)
		rdma_freeaddrinfo(info);
	else
		*out = info;
	return error;
}

void rdma_freeaddrinfo(struct rdma_addrinfo *info)
{
	for (struct rdma_addrinfo *next; info; info = next) {
		next = info->ai_next;
		free(info->ai_src_addr);
		free(info->ai_dst_addr);
		free(info);
	}
}
