/*
 * A signal may arrive while a thread is in the core, on a goroutine's stack of a
 * few kilobytes. So every handler that the program installs is told to use the
 * alternate stack, and threads that call the core get one that is large enough.
 * Go does the same for the handlers that it finds, so this starts when it loads,
 * and a process that never uses RDMA is left alone.
 */
#include <dlfcn.h>
#include <signal.h>
#include <sys/mman.h>

#include "front.h"

enum {
	STACK_SIZE = 1 << 20,
	GUARD_SIZE = 1 << 16
};

static pthread_key_t stack_key;
static _Atomic bool core_used;

int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction changed;

	if (core_used && action && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN) {
		changed = *action;
		changed.sa_flags |= SA_ONSTACK;
		action = &changed;
	}
	return NEXT(sigaction)(number, action, old);
}

/* The C library's signal functions do not call sigaction by that name. */
static sighandler_t move_to_signal_stack(int number, sighandler_t previous)
{
	struct sigaction action;

	if (core_used && previous != SIG_ERR && sigaction(number, NULL, &action) == 0)
		sigaction(number, &action, NULL);
	return previous;
}

sighandler_t signal(int number, sighandler_t handler)
{
	return move_to_signal_stack(number, NEXT(signal)(number, handler));
}

sighandler_t __sysv_signal(int number, sighandler_t handler)
{
	return move_to_signal_stack(number, NEXT(__sysv_signal)(number, handler));
}

static void free_signal_stack(void *memory)
{
	stack_t stack;

	if (sigaltstack(NULL, &stack) == 0 && stack.ss_sp == (char *)memory + GUARD_SIZE &&
	    sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) != 0)
		return; /* the thread is ending from inside a handler */
	munmap(memory, GUARD_SIZE + STACK_SIZE);
}

__attribute__((constructor)) static void create_stack_key(void)
{
	pthread_key_create(&stack_key, free_signal_stack);
}

/* A thread keeps a stack of its own. If none can be mapped, Go gives it a small one. */
void protect_from_signals(void)
{
	stack_t stack;
	char *memory;

	core_used = true;
	if (sigaltstack(NULL, &stack) != 0 || !(stack.ss_flags & SS_DISABLE))
		return;
	memory = mmap(NULL, GUARD_SIZE + STACK_SIZE, PROT_READ | PROT_WRITE,
		      MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
	if (memory == MAP_FAILED)
		return;
	mprotect(memory, GUARD_SIZE, PROT_NONE);
	pthread_setspecific(stack_key, memory);
	sigaltstack(&(stack_t){.ss_sp = memory + GUARD_SIZE, .ss_size = STACK_SIZE}, NULL);
}
