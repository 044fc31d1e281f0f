/* A thread that may be cancelled anywhere must not be so in Go, whose locks it would keep. */
#include <dlfcn.h>

#include "front.h"

int set_cancel_type(int type, int *old)
{
	return NEXT(pthread_setcanceltype)(type, old);
}

int pthread_setcanceltype(int type, int *old)
{
	int error = set_cancel_type(type, old);

	if (!error)
		this_thread.cancels_anywhere = type == PTHREAD_CANCEL_ASYNCHRONOUS;
	return error;
}
