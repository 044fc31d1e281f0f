/* The core's threads, which must not take the program's signals nor outlive its threads. */
#include <dlfcn.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "signals.h"

enum {
	/* What the runtime and a busy device take, with a malloc arena for each thread. */
	LEAST_THREADS = 12,
	LEAST_ADDRESS_SPACE_MIB = 2560,
	WATCH_PERIOD_US = 20000,
};

/* The two only rise, so that the watcher can bound how many run without a lock. */
static _Atomic long threads_started, threads_ended;
static _Atomic bool main_ended, watching;
static pthread_key_t main_key;

/* The thread starts with every signal blocked. */
static int start_thread(pthread_t *thread, int detach_state, void *(*run)(void *), void *argument)
{
	/* A sanitizer in the program must learn of it. */
	static __typeof__(&pthread_create) _Atomic create;
	signal_mask mask = change_mask(SIG_BLOCK, ALL_SIGNALS);
	pthread_attr_t attr;
	int error;

	if (!create)
		create = dlsym(RTLD_DEFAULT, "pthread_create");
	pthread_attr_init(&attr);
	pthread_attr_setdetachstate(&attr, detach_state);
	error = create(thread, &attr, run, argument);
	pthread_attr_destroy(&attr);
	change_mask(SIG_SETMASK, mask);
	return error;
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
		MAIN_AND_WATCHER = 2
	};

	for (;; usleep(WATCH_PERIOD_US)) {
		long started = threads_started, all = count_threads();

		if (all == started - threads_ended + MAIN_AND_WATCHER)
			break;
	}
	change_mask(SIG_SETMASK, 0);
	exit(0);
}

static void watch_if_needed(void)
{
	pthread_t watcher;

	if (main_ended && threads_started && !atomic_exchange(&watching, true))
		start_thread(&watcher, PTHREAD_CREATE_DETACHED, exit_after_program, NULL);
}

static void on_main_exit(void *unused)
{
	main_ended = true;
	watch_if_needed();
}

static void start_process(void)
{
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

struct start {
	void *(*run)(void *);
	void *argument;
};

static void *run_core_thread(void *argument)
{
	struct start start = *(struct start *)argument;

	free(argument);
	this_thread.in_core = this_thread.owned_by_core = true;
	threads_started++;
	watch_if_needed();
	expect_runtime();
	start.run(start.argument);
	threads_ended++;
	return NULL;
}

/* The core's pthread_create. Go's threads are all detached, with the default stack. */
int xroce_core_pthread_create(pthread_t *thread, const pthread_attr_t *attr, void *(*run)(void *),
			      void *argument)
{
	struct start *start = malloc(sizeof(*start));
	int error;

	if (!start)
		return EAGAIN;
	*start = (struct start){run, argument};
	error = start_thread(thread, PTHREAD_CREATE_DETACHED, run_core_thread, start);
	if (error)
		free(start);
	return error;
}

static void *pass_gate(void *gate)
{
	pthread_mutex_lock(gate);
	pthread_mutex_unlock(gate);
	return NULL;
}

static bool can_start_threads(void)
{
	pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
	pthread_t threads[LEAST_THREADS];
	int count = 0;

	pthread_mutex_lock(&gate);
	while (count < LEAST_THREADS &&
	       !start_thread(&threads[count], PTHREAD_CREATE_JOINABLE, pass_gate, &gate))
		count++;
	pthread_mutex_unlock(&gate);
	for (int i = 0; i < count; i++)
		pthread_join(threads[i], NULL);
	return count == LEAST_THREADS;
}

int check_room_for_core(void)
{
	size_t size = (size_t)LEAST_ADDRESS_SPACE_MIB << 20;
	void *room = mmap(NULL, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (room == MAP_FAILED) {
		fprintf(stderr,
			"xroce: the library reserves %d MiB of address space; raise `ulimit -v`\n",
			LEAST_ADDRESS_SPACE_MIB);
		return ENOMEM;
	}
	munmap(room, size);
	if (!can_start_threads()) {
		fprintf(stderr,
			"xroce: the library needs %d threads; raise `ulimit -u` or the cgroup's pids.max\n",
			LEAST_THREADS);
		return EAGAIN;
	}
	return 0;
}
