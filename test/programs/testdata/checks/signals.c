/* Signals and exits, which must be as they are in a process that makes no verbs call. */
#include <poll.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>

#include "checks.h"

static int number;
static volatile sig_atomic_t caught;
static struct end a, b;

static void count(int unused)
{
	caught++;
}

static sigset_t only(int member)
{
	sigset_t set;

	sigemptyset(&set);
	sigaddset(&set, member);
	return set;
}

static bool is_catchable(int candidate)
{
	return candidate != SIGKILL && candidate != SIGSTOP &&
	       (candidate <= SIGSYS || candidate >= SIGRTMIN);
}

#define FOR_EACH_SIGNAL()                                                                          \
	for (number = 1; number < NSIG; number++)                                                  \
		if (describe("signal %d", number), is_catchable(number))

static void use_library(void)
{
	open_ends(&a, &b);
	verify_transfer(&a, b.mr);
}

static void require_action(const struct sigaction *want)
{
	const int flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART | SA_RESETHAND | SA_NODEFER;
	struct sigaction got;

	REQUIRE(!sigaction(number, NULL, &got) && got.sa_handler == want->sa_handler);
	REQUIRE_EQUAL(got.sa_flags & flags, want->sa_flags);
	REQUIRE(!memcmp(&got.sa_mask, &want->sa_mask, sizeof(uint64_t)));
}

CHECK(actions_are_the_programs)
{
	struct sigaction once = {.sa_handler = count, .sa_mask = only(SIGHUP)};
	stack_t stack;

	once.sa_flags = SA_RESETHAND;
	FOR_EACH_SIGNAL()
		REQUIRE(!sigaction(number, &once, NULL));
	use_library();
	REQUIRE(!sigaltstack(NULL, &stack) && stack.ss_flags == SS_DISABLE);
	FOR_EACH_SIGNAL() {
		require_action(&once);
		caught = 0;
		REQUIRE(!kill(getpid(), number) && caught == 1);
		REQUIRE(signal(number, SIG_IGN) == SIG_DFL && !raise(number));
		require_action(&(struct sigaction){
			.sa_handler = SIG_IGN, .sa_flags = SA_RESTART, .sa_mask = only(number)});
	}
}

/* Neither the first call, nor later ones, nor the library's threads take a blocked signal. */
CHECK(blocked_signals_wait)
{
	sigset_t all, mask;

	sigfillset(&all);
	sigprocmask(SIG_SETMASK, &all, NULL);
	REQUIRE(!kill(getpid(), SIGCHLD) && !kill(getpid(), SIGRTMIN));
	use_library();
	sigprocmask(SIG_BLOCK, NULL, &mask);
	REQUIRE(sigwaitinfo(&all, NULL) == SIGCHLD && sigwaitinfo(&all, NULL) == SIGRTMIN);
	FOR_EACH_SIGNAL() {
		REQUIRE(sigismember(&mask, number) && !kill(getpid(), number));
		verify_transfer(&a, b.mr);
		REQUIRE_EQUAL(sigtimedwait(&all, NULL, &(struct timespec){10}), number);
	}
}

static void kill_self(void)
{
	signal(number, SIG_DFL);
	kill(getpid(), number);
}

CHECK(default_actions)
{
	int plain[NSIG];

	REQUIRE(!setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
	FOR_EACH_SIGNAL()
		if (number < SIGTSTP || number > SIGTTOU)
			plain[number] = status_of(kill_self);
	use_library();
	FOR_EACH_SIGNAL()
		if (number < SIGTSTP || number > SIGTTOU)
			REQUIRE_EQUAL(status_of(kill_self), plain[number]);
}

static sigjmp_buf recovery;
static char *forbidden;

static void recover(int unused, siginfo_t *info, void *context)
{
	siglongjmp(recovery, info->si_addr == forbidden ? 1 : 2);
}

static void fault(void)
{
	forbidden = mmap(NULL, 1, number == SIGSEGV ? PROT_NONE : PROT_WRITE, MAP_SHARED,
			 memfd_create("empty", 0), 0);
	*(volatile char *)forbidden = 1;
}

static void fault_ignored(void)
{
	signal(number, SIG_IGN);
	fault();
}

static void fault_blocked(void)
{
	sigset_t set = only(number);

	signal(number, _exit);
	sigprocmask(SIG_BLOCK, &set, NULL);
	use_library();
	fault();
}

static void require_own_fault(int raised)
{
	struct sigaction action = {.sa_sigaction = recover, .sa_flags = SA_SIGINFO};
	int jumped;

	number = raised;
	REQUIRE_EQUAL(WTERMSIG(status_of(fault)), number);
	REQUIRE_EQUAL(WTERMSIG(status_of(fault_ignored)), number);
	REQUIRE_EQUAL(WTERMSIG(status_of(fault_blocked)), number);
	REQUIRE(!sigaction(number, &action, NULL));
	if (!(jumped = sigsetjmp(recovery, true)))
		fault();
	REQUIRE_EQUAL(jumped, 1);
	verify_transfer(&a, b.mr);
}

CHECK(own_faults)
{
	REQUIRE(!setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
	use_library();
	require_own_fault(SIGSEGV);
	require_own_fault(SIGBUS);
}

static void reap(int unused)
{
	int error = errno;

	while (waitpid(-1, NULL, WNOHANG) > 0)
		;
	errno = error;
}

CHECK(children_are_undisturbed)
{
	pid_t child;

	signal(SIGPIPE, SIG_IGN);
	signal(SIGUSR1, count);
	use_library();
	/* Python does this between vfork and exec. */
	if (!(child = vfork())) {
		signal(SIGUSR1, SIG_DFL);
		_exit(0);
	}
	REQUIRE(waitpid(child, NULL, 0) == child && !raise(SIGUSR1) && caught == 1);
	signal(SIGCHLD, reap);
	for (int i = 0; i < 30; i++)
		REQUIRE_EQUAL(system("kill -PIPE $$; exit 3"), W_EXITCODE(3, 0));
}

static void close_ends(void)
{
	REQUIRE(!ibv_destroy_qp(a.qp) && !ibv_close_device(a.context));
}

static void jump_out(int unused)
{
	siglongjmp(recovery, 1);
}

static void quit(int unused)
{
	exit(0);
}

/* Most of these signals arrive during a call. */
CHECK(handlers_that_do_not_return)
{
	struct ibv_wc wc;

	use_library();
	atexit(close_ends);
	sigsetjmp(recovery, true);
	signal(SIGALRM, caught++ < 200 ? jump_out : quit);
	REQUIRE(!setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 200}}, NULL));
	for (;;)
		ibv_poll_cq(a.cq, 1, &wc);
}

static void *work_and_end(void *main_thread)
{
	REQUIRE(!pthread_join(*(pthread_t *)main_thread, NULL));
	use_library();
	usleep(100000);
	caught++;
	return NULL;
}

static void require_work_done(void)
{
	REQUIRE(caught);
}

CHECK(last_thread_ends_process)
{
	static pthread_t main_thread, worker;

	main_thread = pthread_self();
	atexit(require_work_done);
	REQUIRE(!pthread_create(&worker, NULL, work_and_end, &main_thread));
	pthread_exit(NULL);
}

/* Making objects has the runtime collect garbage, for which it would signal threads. */
static void *call_and_sleep(void *context)
{
	struct ibv_wc wc;

	for (int i = 0; i < 1000; i++) {
		struct ibv_cq *cq = ibv_create_cq(context, 4096, NULL, NULL, 0);

		REQUIRE(cq && !ibv_poll_cq(cq, 1, &wc) && !ibv_destroy_cq(cq));
		REQUIRE(!ppoll(NULL, 0, &(struct timespec){0, 20000}, NULL));
	}
	return NULL;
}

CHECK(no_stray_signals)
{
	pthread_t threads[4];

	use_library();
	FOR_EACH_SIGNAL()
		signal(number, count);
	for (size_t i = 0; i < COUNT(threads); i++)
		REQUIRE(!pthread_create(&threads[i], NULL, call_and_sleep, a.context));
	for (size_t i = 0; i < COUNT(threads); i++)
		REQUIRE(!pthread_join(threads[i], NULL));
	REQUIRE(!caught);
}
