/*
 * Go's runtime sets handlers, starts threads and gets memory through these functions.
 * The linker binds it to the ones here, which leave those jobs to the front.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>

#include "abi.h"

#define HIDE(name) __asm__(".hidden " #name)

static __typeof__(&xroce_core_sigaction) front_sigaction;
static __typeof__(&xroce_core_pthread_create) front_pthread_create;
static __typeof__(&xroce_core_reserve_threads) front_reserve_threads;
static __typeof__(&xroce_core_mmap) front_mmap;
static __typeof__(&xroce_core_malloc) front_malloc;

/* The priority puts this before the runtime's start. */
__attribute__((constructor(101))) static void find_front(void)
{
	void *front = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_NOLOAD);

	front_sigaction = dlsym(front, "xroce_core_sigaction");
	front_pthread_create = dlsym(front, "xroce_core_pthread_create");
	front_reserve_threads = dlsym(front, "xroce_core_reserve_threads");
	front_mmap = dlsym(front, "xroce_core_mmap");
	front_malloc = dlsym(front, "xroce_core_malloc");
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

HIDE(mmap);
void *mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	return front_mmap(addr, length, protection, flags, fd, offset);
}

HIDE(malloc);
void *malloc(size_t size)
{
	return front_malloc(size);
}

HIDE(reserve_threads);
int reserve_threads(int total)
{
	return front_reserve_threads(total);
}
