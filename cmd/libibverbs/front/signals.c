/*
 * The program's signal handlers, and the core's.
 *
 * The core copies to and from memory that the program may have unmapped, so it must
 * get its own faults whatever the program does with SIGSEGV and SIGBUS. And a
 * program's handler may exit or jump, so it must not run in the middle of Go. From
 * the first call on, the kernel therefore knows only dispatch, and the actions that
 * each side thinks it has installed are kept here. A process that never uses RDMA
 * is left alone.
 */
#include <dlfcn.h>
#include <sched.h>

#include "signals.h"

/* These reach dispatch even if the program has no handler for them. */
#define ALWAYS_CAUGHT (MEMORY_FAULTS | SIGNAL_BIT(RUNTIME_STARTED))

/* An instruction that raises one of these cannot go on without its handler. */
#define SYNCHRONOUS                                                                                \
	(MEMORY_FAULTS | SIGNAL_BIT(SIGILL) | SIGNAL_BIT(SIGTRAP) | SIGNAL_BIT(SIGFPE) |           \
	 SIGNAL_BIT(SIGSYS))

static void (*_Atomic core_handler)(int, siginfo_t *, void *);

/* The lock guards the rest. Handlers take it, so it is held with signals blocked. */
static atomic_flag lock = ATOMIC_FLAG_INIT;
static struct sigaction actions[NSIG];
/* The process whose actions those are, or 0. The child of vfork shares only the memory. */
static pid_t owner;

static __typeof__(&sigaction) libc_sigaction(void)
{
	return NEXT(sigaction);
}

static signal_mask lock_actions(void)
{
	signal_mask mask = change_mask(SIG_SETMASK, ALL_SIGNALS);

	libc_sigaction(); /* finding it takes the loader's lock, which must come first */
	while (atomic_flag_test_and_set(&lock))
		sched_yield();
	return mask;
}

static void unlock_actions(signal_mask mask)
{
	atomic_flag_clear(&lock);
	change_mask(SIG_SETMASK, mask);
}

static void in_child(void)
{
	atomic_flag_clear(&lock);
	if (owner)
		owner = getpid();
	reblock_faults();
}

__attribute__((constructor)) static void watch_forks(void)
{
	pthread_atfork(NULL, NULL, in_child);
}

static int kernel_action(int number, const struct sigaction *action, struct sigaction *old)
{
	return libc_sigaction()(number, action, old);
}

static bool has_handler(const struct sigaction *action)
{
	return action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

static void dispatch(int number, siginfo_t *info, void *context);

static int install(int number, const struct sigaction *action)
{
	bool always = SIGNAL_BIT(number) & ALWAYS_CAUGHT;
	struct sigaction real = *action;

	if (always || has_handler(action)) {
		real.sa_sigaction = dispatch;
		/* A goroutine's stack has no room for a signal frame. */
		real.sa_flags = (action->sa_flags & ~SA_RESETHAND) | SA_SIGINFO | SA_ONSTACK;
	}
	if (always)
		sigfillset(&real.sa_mask);
	if (always && !has_handler(action))
		real.sa_flags |= SA_RESTART;
	if (kernel_action(number, &real, NULL))
		return -1;
	actions[number] = *action;
	return 0;
}

/* The kernel is asked first, because system(3) and abort(3) change actions unseen. */
static int query(int number, struct sigaction *action)
{
	if (kernel_action(number, NULL, action))
		return -1;
	if (action->sa_sigaction == dispatch)
		*action = actions[number];
	return 0;
}

void take_signals(void)
{
	signal_mask mask = lock_actions();
	struct sigaction action;

	owner = getpid();
	for (int number = 1; number < NSIG; number++)
		if (!query(number, &action) &&
		    (has_handler(&action) || SIGNAL_BIT(number) & ALWAYS_CAUGHT))
			install(number, &action);
	unlock_actions(mask);
}

int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	struct sigaction wanted = action ? *action : (struct sigaction){0}, previous = {0};
	signal_mask mask = lock_actions();
	int status = query(number, &previous);

	if (!status && action)
		status = owner == getpid() ? install(number, &wanted)
					   : kernel_action(number, &wanted, NULL);
	unlock_actions(mask);
	if (!status && old)
		*old = previous;
	return status;
}

/* The core's sigaction. Go finds no handler to pass signals to, and installs none. */
int xroce_core_sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	if (!(SIGNAL_BIT(number) & ALL_SIGNALS))
		return as_status(EINVAL);
	if (old)
		*old = (struct sigaction){.sa_handler = SIG_DFL};
	if (action && action->sa_handler == SIG_DFL) /* it has crashed, and means to die */
		return kernel_action(number, action, NULL);
	if (action && number == SIGSEGV)
		core_handler = action->sa_sigaction;
	return 0;
}

/* The signal comes again once dispatch has returned and the mask lets it. */
static void requeue(int number, siginfo_t *info)
{
	change_mask(SIG_BLOCK, SIGNAL_BIT(number));
	if (syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), number, info))
		raise(number);
}

/* The call that was interrupted is the core's, so resume_signals delivers the signal. */
static void postpone(int number, siginfo_t *info, signal_mask *resumed)
{
	this_thread.postponed |= SIGNAL_BIT(number);
	if (SIGNAL_BIT(number) & MEMORY_FAULTS)
		return; /* the call may yet fault, so it cannot wait in the kernel */
	*resumed |= SIGNAL_BIT(number);
	requeue(number, info);
}

void resume_signals(void)
{
	signal_mask postponed = atomic_exchange(&this_thread.postponed, 0);

	reblock_faults();
	change_mask(SIG_UNBLOCK, postponed & ~MEMORY_FAULTS);
	if (postponed & SIGNAL_BIT(SIGSEGV))
		raise(SIGSEGV);
	if (postponed & SIGNAL_BIT(SIGBUS))
		raise(SIGBUS);
}

static struct sigaction action_to_take(int number)
{
	signal_mask mask = lock_actions();
	struct sigaction action = actions[number], reset = action;

	reset.sa_handler = SIG_DFL;
	if (has_handler(&action) && action.sa_flags & SA_RESETHAND)
		install(number, &reset);
	unlock_actions(mask);
	return action;
}

static void run_handler(const struct sigaction *action, int number, siginfo_t *info,
			ucontext_t *context)
{
	signal_mask mask;

	if (SIGNAL_BIT(number) & ALWAYS_CAUGHT) {
		memcpy(&mask, &action->sa_mask, sizeof(mask));
		mask |= *(signal_mask *)&context->uc_sigmask;
		change_mask(SIG_SETMASK,
			    action->sa_flags & SA_NODEFER ? mask : mask | SIGNAL_BIT(number));
	}
	if (action->sa_flags & SA_SIGINFO)
		action->sa_sigaction(number, info, context);
	else
		action->sa_handler(number);
	this_thread.handled |= action->sa_flags & SA_RESTART ? RESTARTING : INTERRUPTING;
	/* Returning restores a mask that any calls in the handler knew nothing of. */
	reblock_faults();
}

/* Does what the kernel would have done in a process without the core. */
static void deliver(int number, siginfo_t *info, ucontext_t *context, bool synchronous)
{
	signal_mask *resumed = (signal_mask *)&context->uc_sigmask, reblocked = reblock_faults();
	bool blocked = reblocked & SIGNAL_BIT(number);
	struct sigaction action = {.sa_handler = SIG_DFL};

	*resumed |= reblocked;
	if (!blocked)
		action = action_to_take(number);
	if (has_handler(&action)) {
		run_handler(&action, number, info, context);
	} else if (blocked && !synchronous) {
		requeue(number, info);
	} else if (synchronous || action.sa_handler == SIG_DFL) {
		kernel_action(number, &(struct sigaction){.sa_handler = SIG_DFL}, NULL);
		*resumed &= ~SIGNAL_BIT(number);
		requeue(number, info);
	}
}

static void dispatch(int number, siginfo_t *info, void *context)
{
	signal_mask *resumed = (signal_mask *)&((ucontext_t *)context)->uc_sigmask;
	bool synchronous = SIGNAL_BIT(number) & SYNCHRONOUS && info->si_code > 0;

	if (number == RUNTIME_STARTED && this_thread.expects_runtime) {
		this_thread.expects_runtime = false;
		*resumed = ALL_SIGNALS & ~MEMORY_FAULTS;
	} else if (!this_thread.in_core) {
		/* The handler may not return to a call that was about to resume these. */
		*resumed &= ~(this_thread.postponed & ~MEMORY_FAULTS);
		this_thread.postponed &= MEMORY_FAULTS;
		deliver(number, info, context, synchronous);
	} else if (synchronous && SIGNAL_BIT(number) & MEMORY_FAULTS && core_handler) {
		core_handler(number, info, context);
	} else if (synchronous) {
		deliver(number, info, context, true);
	} else if (this_thread.owned_by_core) {
		tgkill(getpid(), getpid(), number); /* a SIGSEGV or SIGBUS from kill(2) */
	} else {
		postpone(number, info, resumed);
	}
}

/*
 * Go unblocks SIGCHLD, SIGRTMIN and others on each thread that it starts or is called
 * on, and would so take them from the program's sigwait or signalfd. A signal that is
 * pending for this thread comes at that very instant, before any that is pending for
 * the process, and dispatch answers it by blocking them again.
 */
void expect_runtime(void)
{
	this_thread.expects_runtime = true;
	tgkill(getpid(), gettid(), RUNTIME_STARTED);
}
