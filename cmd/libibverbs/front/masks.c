/*
 * What a thread needs to survive a fault in the core: SIGSEGV and SIGBUS unblocked,
 * and a signal stack. Both are seen to at its first call, and again at the first
 * after the program may have changed them, so that other calls need no system call.
 * The program is told only of its own mask and stack.
 */
#undef _FORTIFY_SOURCE
#include <dlfcn.h>
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include "signals.h"

enum {
	STACK_SIZE = 1 << 20,
	GUARD_SIZE = 1 << 16
};

void unblock_faults(void)
{
	this_thread.unblocked |= change_mask(SIG_UNBLOCK, MEMORY_FAULTS) & MEMORY_FAULTS;
}

signal_mask reblock_faults(void)
{
	signal_mask faults = this_thread.unblocked;

	if (this_thread.in_core)
		return 0;
	if (faults)
		change_mask(SIG_BLOCK, faults);
	this_thread.unblocked = 0;
	this_thread.ready = 0;
	return faults;
}

#define CHANGES_MASK(type, name, parameters, arguments)                                            \
	type name parameters;                                                                      \
	type name parameters                                                                       \
	{                                                                                          \
		reblock_faults();                                                                  \
		return NEXT(name) arguments;                                                       \
	}

#define JUMPS(name)                                                                                \
	void name(sigjmp_buf to, int value) __attribute__((noreturn));                             \
	void name(sigjmp_buf to, int value)                                                        \
	{                                                                                          \
		if (to->__mask_was_saved)                                                          \
			reblock_faults();                                                          \
		NEXT(name)(to, value);                                                             \
		abort();                                                                           \
	}

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
/* clang-format off */
CHANGES_MASK(int, sigprocmask, (int how, const sigset_t *set, sigset_t *old), (how, set, old))
CHANGES_MASK(int, pthread_sigmask, (int how, const sigset_t *set, sigset_t *old), (how, set, old))
CHANGES_MASK(int, sigblock, (int mask), (mask))
CHANGES_MASK(int, sigsetmask, (int mask), (mask))
CHANGES_MASK(int, sighold, (int number), (number))
CHANGES_MASK(int, sigrelse, (int number), (number))
CHANGES_MASK(int, setcontext, (const ucontext_t *to), (to))
CHANGES_MASK(int, swapcontext, (ucontext_t *from, const ucontext_t *to), (from, to))
/* The new thread inherits the mask. */
CHANGES_MASK(int, pthread_create,
	     (pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *), void *argument),
	     (thread, attr, run, argument))
JUMPS(siglongjmp)
JUMPS(longjmp)
JUMPS(__longjmp_chk)
/* clang-format on */

static pthread_key_t stack_key;
static THREAD_LOCAL char *own_stack;

static int kernel_stack(const stack_t *stack, stack_t *old)
{
	return syscall(SYS_sigaltstack, stack, old);
}

int sigaltstack(const stack_t *stack, stack_t *old)
{
	int status = NEXT(sigaltstack)(stack, old);

	if (stack)
		this_thread.ready = 0;
	if (!status && old && own_stack && old->ss_sp == own_stack)
		*old = (stack_t){.ss_flags = SS_DISABLE};
	return status;
}

static void free_signal_stack(void *memory)
{
	stack_t stack;

	if (kernel_stack(NULL, &stack) == 0 && stack.ss_sp == own_stack &&
	    kernel_stack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) != 0)
		return; /* the thread is ending from inside a handler */
	munmap(memory, GUARD_SIZE + STACK_SIZE);
	own_stack = NULL;
	this_thread.ready = 0;
}

__attribute__((constructor)) static void create_stack_key(void)
{
	pthread_key_create(&stack_key, free_signal_stack);
}

/* A thread keeps a stack of its own. If none can be mapped, Go gives it a small one. */
void give_signal_stack(void)
{
	stack_t stack;
	char *memory;

	if (kernel_stack(NULL, &stack) != 0 || !(stack.ss_flags & SS_DISABLE))
		return;
	if (!own_stack) {
		memory = mmap(NULL, GUARD_SIZE + STACK_SIZE, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
		if (memory == MAP_FAILED)
			return;
		mprotect(memory, GUARD_SIZE, PROT_NONE);
		pthread_setspecific(stack_key, memory);
		own_stack = memory + GUARD_SIZE;
	}
	kernel_stack(&(stack_t){.ss_sp = own_stack, .ss_size = STACK_SIZE}, NULL);
}
