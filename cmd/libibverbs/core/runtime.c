/*
 * Go's runtime sets handlers and starts threads through these two functions. The
 * linker binds it to the ones here, which leave both jobs to the front.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>

#include "abi.h"

#define HIDE(name) __asm__(".hidden " #name)

static __typeof__(&xroce_core_sigaction) front_sigaction;
static __typeof__(&xroce_core_pthread_create) front_pthread_create;

/* The priority puts this before the runtime's start. */
__attribute__((constructor(101))) static void find_front(void)
{
	void *front = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);

	front_sigaction = dlsym(front, "xroce_core_sigaction");
	front_pthread_create = dlsym(front, "xroce_core_pthread_create");
}

HIDE(sigaction);
int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	return front_sigaction(number, action, old);
}

HIDE(pthread_create);
int pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *),
		   void *argument)
{
	return front_pthread_create(thread, attr, run, argument);
}
