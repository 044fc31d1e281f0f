/*
 * The core's threads, which must not take the program's signals nor outlive its threads.
 *
 * Go's runtime aborts when it cannot start one. So the core has them started ahead, in
 * a call that can fail, and each waits as a spare until the runtime asks for it.
 */
#include <dlfcn.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/stat.h>

#include "signals.h"

enum {
	WATCH_PERIOD_US = 20000,
	RETRY_PERIOD_US = 20000,
	PATIENCE_S = 10,
	MONITOR_THREAD = 2,
	USUAL_SLACK_NS = 50000,
};

struct job {
	void *(*run)(void *);
	void *argument;
};

struct spare {
	struct spare *next;
	pthread_t thread;
	sem_t called;
	/* Without one, it ends. */
	struct job job;
};

/* The lock guards the spares. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct spare *spares;
static int spare_count;
static _Atomic int busy_count, runtime_threads;

/* The two only rise, so that the watcher can bound how many run without a lock. */
static _Atomic long threads_started, threads_ended;
static _Atomic bool main_ended, watching;
static pthread_key_t main_key;

static void *await_job(void *argument)
{
	struct spare *spare = argument;
	struct job job;

	threads_started++;
	while (sem_wait(&spare->called))
		;
	job = spare->job;
	free(spare);
	if (job.run) {
		job.run(job.argument);
		busy_count--;
	}
	threads_ended++;
	return NULL;
}

/* The thread starts with every signal blocked. */
static bool start_thread(struct spare *spare)
{
	/* A sanitizer in the program must learn of it. */
	static __typeof__(&pthread_create) _Atomic create;
	signal_mask mask = change_mask(SIG_BLOCK, ALL_SIGNALS);
	int error;

	if (!create)
		create = dlsym(RTLD_DEFAULT, "pthread_create");
	error = create(&spare->thread, NULL, await_job, spare);
	if (!error)
		pthread_detach(spare->thread);
	change_mask(SIG_SETMASK, mask);
	return !error;
}

static bool add_spare(void)
{
	struct spare *spare = xroce_core_malloc(sizeof(*spare));

	if (!spare || sem_init(&spare->called, 0, 0) || !start_thread(spare)) {
		free(spare);
		return false;
	}
	spare->next = spares;
	spares = spare;
	spare_count++;
	return true;
}

static pthread_t call_spare(struct job job)
{
	struct spare *spare = spares;
	pthread_t thread = spare->thread;

	spares = spare->next;
	spare_count--;
	spare->job = job;
	sem_post(&spare->called);
	return thread;
}

static bool start_job(struct job job, pthread_t *thread)
{
	bool started;

	pthread_mutex_lock(&lock);
	started = spares || add_spare();
	if (started) {
		busy_count++;
		*thread = call_spare(job);
	}
	pthread_mutex_unlock(&lock);
	return started;
}

/* If it fails, the program gets back the threads that it took. */
int xroce_core_reserve_threads(int total)
{
	struct heritage own;
	int had, wanted;
	bool enough;

	pthread_mutex_lock(&lock);
	had = spare_count;
	wanted = total - busy_count;
	if (had < wanted) {
		own = assume_runtime_heritage();
		while (spare_count < wanted && add_spare())
			;
		restore_heritage(&own);
	}
	enough = spare_count >= wanted;
	while (!enough && spare_count > had)
		call_spare((struct job){0});
	pthread_mutex_unlock(&lock);
	return enough ? 0 : EAGAIN;
}

/* The directory has a link for each thread, besides the usual two. */
static long count_threads(void)
{
	struct stat tasks;

	return stat("/proc/self/task", &tasks) ? -1 : (long)tasks.st_nlink - 2;
}

/* Once main has called pthread_exit, the process ends with the program's last thread. */
static void *exit_after_program(void *unused)
{
	enum {
		MAIN = 1
	};

	for (;; usleep(WATCH_PERIOD_US)) {
		long started = threads_started, all = count_threads();

		if (all == started - threads_ended + MAIN)
			break;
	}
	change_mask(SIG_SETMASK, 0);
	exit(0);
}

static void watch_if_needed(void)
{
	pthread_t watcher;

	if (main_ended && threads_started > threads_ended && !atomic_exchange(&watching, true))
		watching = start_job((struct job){exit_after_program}, &watcher);
}

static void on_main_exit(void *unused)
{
	main_ended = true;
	watch_if_needed();
}

static void start_process(void)
{
	lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
	spares = NULL;
	spare_count = busy_count = runtime_threads = 0;
	threads_started = threads_ended = 0;
	main_ended = watching = false;
	if (gettid() == getpid())
		pthread_setspecific(main_key, &main_key);
}

__attribute__((constructor)) static void watch_main(void)
{
	pthread_key_create(&main_key, on_main_exit);
	pthread_atfork(NULL, NULL, start_process);
	start_process();
}

static void *run_runtime(void *argument)
{
	struct job job = *(struct job *)argument;

	free(argument);
	this_thread.in_core = this_thread.owned_by_core = true;
	watch_if_needed();
	expect_runtime();
	return job.run(job.argument);
}

/*
 * The core's pthread_create. Go's threads are all detached, with the default stack.
 * It has already given this one work, so all that is left at a limit is to wait.
 */
/*
 * Only the monitor, which is the second thread that the runtime starts, should have the
 * slack that all inherit. The others sleep for 3 us before they take a goroutine that
 * has been woken, and that would last for milliseconds.
 */
static void *run_punctually(void *argument)
{
	prctl(PR_SET_TIMERSLACK, USUAL_SLACK_NS);
	return run_runtime(argument);
}

int xroce_core_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *),
			      void *argument)
{
	struct job *job = xroce_core_malloc(sizeof(*job));
	bool monitor = ++runtime_threads == MONITOR_THREAD;

	if (!job)
		return ENOMEM;
	*job = (struct job){run, argument};
	for (long waited = 0; waited < PATIENCE_S * 1000000L;) {
		if (start_job((struct job){monitor ? run_runtime : run_punctually, job}, thread))
			return 0;
		if (make_room_for_stack())
			continue;
		usleep(RETRY_PERIOD_US);
		waited += RETRY_PERIOD_US;
	}
	fputs("xroce: the library must have another thread; " RAISE_THREADS "\n", stderr);
	return ENOMEM; /* the runtime would try again after EAGAIN */
}
