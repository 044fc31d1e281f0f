/* What xroce offers a C program beyond libibverbs. There is nothing more to link. */
#ifndef XROCE_H
#define XROCE_H

#include <dlfcn.h>
#include <errno.h>
#include <infiniband/verbs.h>

/*
 * xroce_alloc_mr returns an MR of length zeroed bytes of device memory, at mr->addr.
 * XDP serves WRITEs, atomics and short READs on it with no help from the process.
 * Parts of it may be registered again with ibv_reg_mr, and remain device memory.
 * ibv_dereg_mr frees it.
 *
 * It returns NULL and sets errno if it fails: to EOPNOTSUPP if the program is not
 * under xroce run, so that the program can fall back on malloc and ibv_reg_mr.
 */
static inline struct ibv_mr *xroce_alloc_mr(struct ibv_pd *pd, size_t length, unsigned int access)
{
	struct ibv_mr *(*allocate)(struct ibv_pd *, size_t, unsigned int) = NULL;
	void *library = dlopen("libibverbs.so.1", RTLD_LAZY | RTLD_NOLOAD);

	if (library) {
		void *symbol = dlsym(library, "xroce_alloc_mr_1");

		memcpy(&allocate, &symbol, sizeof(allocate));
		dlclose(library);
	}
	if (!allocate) {
		errno = EOPNOTSUPP;
		return NULL;
	}
	return allocate(pd, length, access);
}

#endif
