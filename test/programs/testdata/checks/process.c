/* Events, signals, threads and forks: how the library lives in a C process. */
#include <dirent.h>
#include <fcntl.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <rdma/rdma_cma.h>

#include "checks.h"

static bool readable(int fd, int milliseconds)
{
	return poll(&(struct pollfd){fd, POLLIN}, 1, milliseconds) == 1;
}

CHECK(pollable_descriptors)
{
	struct rdma_event_channel *cm = rdma_create_event_channel();
	struct ibv_async_event event;
	struct rdma_cm_event *cm_event;
	struct ibv_mr wrong;
	struct ibv_cq *cq;
	struct end a, b;
	void *context;

	open_ends(&a, &b);
	REQUIRE(cm && !fcntl(cm->fd, F_SETFL, O_NONBLOCK));
	REQUIRE(rdma_get_cm_event(cm, &cm_event) == -1 && errno == EAGAIN);

	REQUIRE(!fcntl(b.channel->fd, F_SETFL, O_NONBLOCK) && !ibv_req_notify_cq(b.cq, 0));
	REQUIRE(ibv_get_cq_event(b.channel, &cq, &context) == -1 && errno == EAGAIN);
	post_receive(&b);
	post(&a, IBV_WR_SEND, b.mr, 8);
	REQUIRE(readable(b.channel->fd, -1) && !ibv_get_cq_event(b.channel, &cq, &context));
	REQUIRE(cq == b.cq && context == (void *)1 && !readable(b.channel->fd, 0));
	ibv_ack_cq_events(cq, 1);
	REQUIRE(!await_completion(&a).status);

	wrong = *b.mr;
	wrong.rkey++;
	post(&a, IBV_WR_RDMA_WRITE, &wrong, 8);
	REQUIRE(await_completion(&a).status == IBV_WC_REM_ACCESS_ERR);
	do { /* the port may have news too */
		REQUIRE(readable(b.context->async_fd, -1) &&
			!ibv_get_async_event(b.context, &event));
		ibv_ack_async_event(&event);
	} while (event.event_type != IBV_EVENT_QP_ACCESS_ERR);
	REQUIRE(event.element.qp == b.qp);

	REQUIRE(ibv_destroy_comp_channel(b.channel) == EBUSY && ibv_destroy_cq(b.cq) == EBUSY);
	REQUIRE(!ibv_destroy_qp(b.qp) && !ibv_destroy_cq(b.cq) &&
		!ibv_destroy_comp_channel(b.channel));
	REQUIRE(!ibv_dereg_mr(b.mr) && !ibv_dealloc_pd(b.pd) && !ibv_close_device(b.context));
}

static volatile sig_atomic_t alarms;

static void use_much_stack(int number)
{
	volatile char room[100000];

	for (size_t i = 0; i < sizeof(room); i += 64)
		room[i] = 1;
	alarms++;
}

static void start_alarms(void)
{
	REQUIRE(!setitimer(ITIMER_REAL, &(struct itimerval){{0, 500}, {0, 500}}, NULL));
}

/* Most of these signals arrive while the thread is in Go. */
CHECK(handler_during_calls)
{
	struct end a, b;

	open_ends(&a, &b);
	signal(SIGALRM, use_much_stack);
	start_alarms();
	while (alarms < 300)
		verify_transfer(&a, b.mr);
}

static void *await_event(void *channel)
{
	struct ibv_cq *cq;
	void *context;

	REQUIRE(ibv_get_cq_event(channel, &cq, &context) == -1 && errno == EINTR);
	return NULL;
}

CHECK(interrupted_waits)
{
	struct end a = open_end();
	pthread_t thread;
	void *result;

	REQUIRE(!pthread_create(&thread, NULL, await_event, a.channel) && !pthread_cancel(thread));
	REQUIRE(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
	sigaction(SIGALRM, &(struct sigaction){.sa_handler = use_much_stack}, NULL);
	start_alarms();
	await_event(a.channel);
}

static _Atomic long polls;

static void *poll_for_ever(void *cq)
{
	struct ibv_wc wc;

	pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
	for (;; polls++)
		ibv_poll_cq(cq, 1, &wc);
	return NULL;
}

CHECK(asynchronous_cancellation)
{
	pthread_t thread;
	struct end a, b;
	void *result;

	open_ends(&a, &b);
	for (int i = 0; i < 10; i++) {
		REQUIRE(!pthread_create(&thread, NULL, poll_for_ever, a.cq));
		for (long before = polls; polls == before;)
			usleep(1000);
		REQUIRE(!pthread_cancel(thread) && !pthread_join(thread, &result));
		REQUIRE(result == PTHREAD_CANCELED);
	}
	verify_transfer(&a, b.mr);
}

CHECK(sigwait_after_load)
{
	sigset_t set;
	int number;

	open_end();
	sigemptyset(&set);
	sigaddset(&set, SIGTERM);
	sigprocmask(SIG_BLOCK, &set, NULL);
	kill(getpid(), SIGTERM);
	usleep(50000);
	REQUIRE(!sigwait(&set, &number) && number == SIGTERM);
}

/* The program keeps its CPU and its limit, and the library's threads get the process's CPUs. */
CHECK(affinity_and_limits)
{
	struct rlimit files = {1024, 4096};
	cpu_set_t all, one, now;
	struct dirent *task;
	struct end a, b;
	int others = 0;
	DIR *tasks;

	REQUIRE(!sched_getaffinity(0, sizeof(all), &all) && !setrlimit(RLIMIT_NOFILE, &files));
	CPU_ZERO(&one);
	CPU_SET(sched_getcpu(), &one);
	REQUIRE(!sched_setaffinity(0, sizeof(one), &one));
	open_ends(&a, &b);
	verify_transfer(&a, b.mr);

	REQUIRE(!getrlimit(RLIMIT_NOFILE, &files) && files.rlim_cur == 1024);
	REQUIRE(tasks = opendir("/proc/self/task"));
	while ((task = readdir(tasks))) {
		pid_t id = atoi(task->d_name);

		if (!id || sched_getaffinity(id, sizeof(now), &now))
			continue;
		others += id != getpid();
		REQUIRE(CPU_EQUAL(&now, id == getpid() ? &one : &all));
	}
	REQUIRE(others);
}

static long timer_slack(pid_t thread)
{
	char path[64];
	long slack = 0;
	FILE *file;

	snprintf(path, sizeof(path), "/proc/%d/timerslack_ns", thread);
	if ((file = fopen(path, "r"))) {
		REQUIRE(fscanf(file, "%ld", &slack) == 1);
		fclose(file);
	}
	return slack;
}

/* One that hands a goroutine over must not sleep as long as the runtime's monitor may. */
CHECK(timer_slack_of_threads)
{
	int usual = 0, lax = 0;
	struct dirent *task;
	DIR *tasks;

	REQUIRE(!prctl(PR_SET_TIMERSLACK, 1234));
	open_end();
	REQUIRE(tasks = opendir("/proc/self/task"));
	while ((task = readdir(tasks))) {
		usual += timer_slack(atoi(task->d_name)) == 50000;
		lax += timer_slack(atoi(task->d_name)) > 1000000;
	}
	/* The device's background thread sets its own. */
	REQUIRE(usual > 1 && lax && prctl(PR_GET_TIMERSLACK) == 1234);
}

static void *transfer(void *unused)
{
	struct end a, b;

	open_ends(&a, &b);
	for (int i = 0; i < 20; i++)
		verify_transfer(&a, b.mr);
	return NULL;
}

CHECK(first_calls_on_many_threads)
{
	pthread_t threads[4];

	for (int round = 0; round < 2; round++) {
		for (int i = 0; i < 4; i++)
			REQUIRE(!pthread_create(&threads[i], NULL, transfer, NULL));
		for (int i = 0; i < 4; i++)
			REQUIRE(!pthread_join(threads[i], NULL));
	}
}

static void fork_and_transfer(int generations)
{
	struct end a, b;
	pid_t child;
	int status;

	open_ends(&a, &b);
	if (generations) {
		REQUIRE((child = fork()) >= 0);
		if (!child) {
			REQUIRE(!ibv_reg_mr(a.pd, a.bytes, SIZE, 0) && errno == EBADF);
			REQUIRE(ibv_destroy_qp(a.qp) == EBADF);
			fork_and_transfer(generations - 1);
			exit(0);
		}
		REQUIRE(waitpid(child, &status, 0) == child && !status);
	}
	verify_transfer(&a, b.mr);
}

CHECK(fork_after_use)
{
	fork_and_transfer(2);
}

static struct end parent;

static void use_inherited_context(void)
{
	struct end a = end_in(parent.context), b = open_end();
	struct ibv_async_event event;

	REQUIRE(!ibv_create_cq(a.context, 1, NULL, parent.channel, 0) && errno == EBADF);
	REQUIRE(ibv_dealloc_pd(parent.pd) == EBADF);
	while (!ibv_get_async_event(a.context, &event))
		ibv_ack_async_event(&event);
	REQUIRE(errno == EAGAIN);
	connect_ends(&a, &b);
	verify_transfer(&a, b.mr);
	verify_transfer(&b, a.mr);
	REQUIRE(!ibv_close_device(a.context));
}

static void close_inherited_context(void)
{
	REQUIRE(!ibv_close_device(parent.context));
}

/* A daemon opens its device, so as to report failure, and then forks. */
CHECK(inherited_context)
{
	struct end b;

	open_ends(&parent, &b);
	REQUIRE(!fcntl(parent.context->async_fd, F_SETFL, O_NONBLOCK));
	REQUIRE(!status_of(use_inherited_context) && !status_of(close_inherited_context));
	verify_transfer(&parent, b.mr);
}
