/*
 * The ways to allocate and register memory that came after rdma-core 58. This
 * file declares their ABI itself, so that it builds with older headers too.
 */
#include <errno.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

struct ibv_pd;
struct ibv_mr;

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
				unsigned int access);

struct ibv_buf {
	struct ibv_pd *pd;
	void *addr;
	size_t size;
};

enum {
	HAS_IOVA = 1 << 0,
	HAS_ADDR = 1 << 1,
	HAS_BUF = 1 << 5,
};

struct ibv_mr_init_attr {
	size_t length;
	int access;
	uint64_t comp_mask, iova;
	void *addr;
	int fd;
	uint64_t fd_offset;
	void *dmah;
	struct ibv_buf *buf;
};

static void *fail(int error)
{
	errno = error;
	return NULL;
}

void *ibv_alloc_buf(struct ibv_pd *pd, size_t size, struct ibv_buf **out)
{
	void *addr = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (addr == MAP_FAILED)
		return NULL;
	*out = malloc(sizeof(**out));
	if (!*out) {
		munmap(addr, size);
		return fail(ENOMEM);
	}
	**out = (struct ibv_buf){pd, addr, size};
	return addr;
}

void ibv_free_buf(struct ibv_buf *buf)
{
	munmap(buf->addr, buf->size);
	free(buf);
}

int ibv_export_buf_dmabuf_fd(struct ibv_buf *buf)
{
	errno = ENODATA; /* it is ordinary memory */
	return -1;
}

static int holds(const struct ibv_buf *buf, const void *addr, size_t length)
{
	size_t offset = (uintptr_t)addr - (uintptr_t)buf->addr;

	return offset <= buf->size && length <= buf->size - offset;
}

struct ibv_mr *ibv_reg_mr_ex(struct ibv_pd *pd, struct ibv_mr_init_attr *attr)
{
	uint64_t given = attr->comp_mask;

	if (given & ~(uint64_t)(HAS_IOVA | HAS_ADDR | HAS_BUF))
		return fail(EOPNOTSUPP);
	if (!(given & HAS_ADDR) ||
	    (given & HAS_BUF &&
	     (attr->buf->pd != pd || !holds(attr->buf, attr->addr, attr->length))))
		return fail(EINVAL);
	return ibv_reg_mr_iova2(pd, attr->addr, attr->length,
				given & HAS_IOVA ? attr->iova : (uintptr_t)attr->addr,
				attr->access);
}

struct ibv_mr *ibv_reg_buf_mr(struct ibv_pd *pd, struct ibv_buf *buf, void *addr, size_t length,
			      int access)
{
	struct ibv_mr_init_attr attr = {length, access, HAS_ADDR | HAS_BUF, .addr = addr,
					.buf = buf};

	return ibv_reg_mr_ex(pd, &attr);
}
