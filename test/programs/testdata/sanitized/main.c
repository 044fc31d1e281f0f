/* Frees all that is its own, so LeakSanitizer must find nothing. */
#include <rdma/rdma_cma.h>

int main(void)
{
	struct ibv_context **shared = rdma_get_devices(NULL);
	struct ibv_context *own = shared ? ibv_open_device(shared[0]->device) : NULL;

	rdma_free_devices(shared);
	return !own || !ibv_alloc_pd(own) || ibv_close_device(own);
}
