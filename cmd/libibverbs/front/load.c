/* Loading the Go core, as late as possible and once more in each forked child. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "signals.h"

#define CORE_FILE "libxroce-core.so"
#define RUNTIME_SLACK_NS 4000000UL
/* Enough for one caller and one device. */
#define FIRST_THREADS 14

uint32_t epoch = 1;
THREAD_LOCAL struct thread this_thread;

/* The CPUs that the process was started on, if has_cpus. */
static cpu_set_t process_cpus;
static bool has_cpus;

/* The lock guards the rest. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char core_path[PATH_MAX];
static void *core;
/* Why the core could not be loaded. It is tried, and the user is told, only once. */
static int failure;
static bool ancestor_loaded;
static struct verbs_context context_template;

/* The program's threads that have called this core, and have not ended. */
static _Atomic int callers;
static pthread_key_t caller_key;

static void on_caller_exit(void *unused)
{
	callers--;
}

static void before_fork(void)
{
	pthread_mutex_lock(&lock);
}

static void after_fork(void)
{
	pthread_mutex_unlock(&lock);
}

static void in_child(void)
{
	ancestor_loaded |= core != NULL;
	core = NULL;
	failure = 0;
	epoch++;
	callers = 0;
	pthread_setspecific(caller_key, NULL);
	after_fork();
}

/* The core is found now, because a relative path would not survive chdir. */
__attribute__((constructor)) static void prepare(void)
{
	char own[PATH_MAX];
	Dl_info info;

	if (dladdr(prepare, &info) && realpath(info.dli_fname, own))
		snprintf(core_path, sizeof(core_path), "%.*s/" CORE_FILE,
			 (int)(strrchr(own, '/') - own), own);
	has_cpus = sched_getaffinity(0, sizeof(process_cpus), &process_cpus) == 0;
	pthread_key_create(&caller_key, on_caller_exit);
	pthread_atfork(before_fork, after_fork, in_child);

	install_device_ops(&context_template);
	install_memory_ops(&context_template);
	install_dm_ops(&context_template);
	install_cq_ops(&context_template);
	install_qp_ops(&context_template);
}

/* A NIC has acknowledged whatever the program has seen. */
__attribute__((destructor)) static void finish(void)
{
	if (core)
		CALL(coreExit);
}

/*
 * The loader would hand back the ancestor's dead runtime for the same file, so a
 * child loads a copy. Its descriptor stays open to keep the name unique.
 */
static bool copy_core(char *name, size_t size)
{
	int from = open(core_path, O_RDONLY | O_CLOEXEC);
	int to = from < 0 ? -1 : memfd_create(CORE_FILE, MFD_CLOEXEC);
	ssize_t sent = -1;

	while (to >= 0 && (sent = sendfile(to, from, NULL, INT_MAX)) > 0)
		;
	if (sent < 0) {
		fprintf(stderr, "xroce: copy %s for a forked process: %m\n", core_path);
		close(to);
	}
	close(from);
	snprintf(name, size, "/proc/%d/fd/%d", getpid(), to);
	return sent == 0;
}

static void adopt_thread(void *library)
{
	signal_mask mask = change_mask(SIG_SETMASK, ALL_SIGNALS);

	pthread_setspecific(caller_key, &callers);
	expect_runtime();
	((__typeof__(&coreAdoptThread))dlsym(library, "coreAdoptThread"))(++callers);
	change_mask(SIG_SETMASK, mask);
	this_thread.adopted = epoch;
}

static void *open_core(void)
{
	char copy[64];
	void *library;

	if (ancestor_loaded && !copy_core(copy, sizeof(copy)))
		return NULL;
	library = dlopen(ancestor_loaded ? copy : core_path, RTLD_NOW | RTLD_LOCAL);
	if (!library) {
		fprintf(stderr, "xroce: %s; build or install xroce again\n", dlerror());
		return NULL;
	}
	adopt_thread(library);
	((__typeof__(&coreStart))dlsym(library, "coreStart"))(&context_template, epoch);
	return library;
}

/*
 * The calling thread may be confined to one CPU, on which it spins. And Go's monitor
 * takes a thread that is back in the program for one that is blocked, so without
 * slack it would wake every 20 us to look at it.
 */
struct heritage assume_runtime_heritage(void)
{
	struct heritage own = {prctl(PR_GET_TIMERSLACK)};

	own.has_cpus = has_cpus && sched_getaffinity(0, sizeof(own.cpus), &own.cpus) == 0 &&
		       sched_setaffinity(0, sizeof(process_cpus), &process_cpus) == 0;
	prctl(PR_SET_TIMERSLACK, RUNTIME_SLACK_NS);
	return own;
}

void restore_heritage(const struct heritage *own)
{
	prctl(PR_SET_TIMERSLACK, own->timer_slack);
	if (own->has_cpus)
		sched_setaffinity(0, sizeof(own->cpus), &own->cpus);
}

static int reserve_first_threads(void)
{
	int error = xroce_core_reserve_threads(FIRST_THREADS);

	if (error)
		fprintf(stderr, "xroce: the library needs %d threads; " RAISE_THREADS "\n",
			FIRST_THREADS);
	return error;
}

/* Go raises the limit on descriptors, which select(2) minds. */
static int load_core(void)
{
	int error = check_address_space() ?: reserve_first_threads();
	struct heritage own;
	struct rlimit files;

	if (error)
		return error;
	hold_headroom();
	take_signals();
	getrlimit(RLIMIT_NOFILE, &files);
	own = assume_runtime_heritage();

	core = open_core();

	restore_heritage(&own);
	setrlimit(RLIMIT_NOFILE, &files);
	return core ? 0 : ELIBACC;
}

static int resolve(struct entry *entry)
{
	int cancellable, error;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellable);
	pthread_mutex_lock(&lock);
	if (!core && !failure)
		failure = load_core();
	error = failure;
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(cancellable, NULL);
	if (error)
		return error;
	entry->function = dlsym(core, entry->name);
	entry->epoch = epoch;
	return 0;
}

int prepare_call(struct entry *entry)
{
	int error;

	give_signal_stack();
	error = entry->epoch == epoch ? 0 : resolve(entry);
	if (error)
		return error;
	if (this_thread.adopted != epoch)
		adopt_thread(core);
	unblock_faults();
	this_thread.ready = epoch;
	return 0;
}

/* AddressSanitizer refuses to start behind another library, lest that one be a malloc. */
const char *__asan_default_options(void)
{
	return "verify_asan_link_order=0";
}

/* An iWARP message has completed once TCP has it. This runs after rsockets have finished. */
__attribute__((destructor(101))) static void settle_connections(void)
{
	if (core && getenv("XROCE_IWARP"))
		CALL(coreSettleConnections);
}
