/* The older ways to set a handler. The C library's own would not call our sigaction. */
#include "signals.h"

/* The signals for which siginterrupt has turned restarting off. */
static _Atomic signal_mask interrupting;

static bool is_signal(int number)
{
	return number > 0 && number < NSIG;
}

static sighandler_t set_handler(int number, sighandler_t handler, int flags, bool masks_itself)
{
	struct sigaction old, action = {.sa_handler = handler, .sa_flags = flags};

	if (handler == SIG_ERR) {
		errno = EINVAL;
		return SIG_ERR;
	}
	if (masks_itself)
		sigaddset(&action.sa_mask, number);
	return sigaction(number, &action, &old) ? SIG_ERR : old.sa_handler;
}

sighandler_t signal(int number, sighandler_t handler)
{
	bool interrupts = is_signal(number) && interrupting & SIGNAL_BIT(number);

	return set_handler(number, handler, interrupts ? 0 : SA_RESTART, true);
}

sighandler_t bsd_signal(int number, sighandler_t handler)
{
	return signal(number, handler);
}

sighandler_t ssignal(int number, sighandler_t handler)
{
	return signal(number, handler);
}

sighandler_t __sysv_signal(int number, sighandler_t handler)
{
	return set_handler(number, handler, SA_RESETHAND | SA_NODEFER, false);
}

sighandler_t sysv_signal(int number, sighandler_t handler)
{
	return __sysv_signal(number, handler);
}

int __sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
	return sigaction(number, action, old);
}

int sigignore(int number)
{
	return set_handler(number, SIG_IGN, 0, false) == SIG_ERR ? -1 : 0;
}

sighandler_t sigset(int number, sighandler_t handler)
{
	struct sigaction old, action = {.sa_handler = handler};
	bool holds = handler == SIG_HOLD;
	sigset_t set, blocked;

	sigemptyset(&set);
	if (sigaddset(&set, number) || sigaction(number, holds ? NULL : &action, &old))
		return SIG_ERR;
	sigprocmask(holds ? SIG_BLOCK : SIG_UNBLOCK, &set, &blocked);
	return sigismember(&blocked, number) ? SIG_HOLD : old.sa_handler;
}

int siginterrupt(int number, int interrupts)
{
	struct sigaction action;

	if (sigaction(number, NULL, &action))
		return -1;
	if (interrupts) {
		interrupting |= SIGNAL_BIT(number);
		action.sa_flags &= ~SA_RESTART;
	} else {
		interrupting &= ~SIGNAL_BIT(number);
		action.sa_flags |= SA_RESTART;
	}
	return sigaction(number, &action, NULL);
}
