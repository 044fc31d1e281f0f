/* Loading the Go core, as late as possible and once more in each forked child. */
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <unistd.h>

#include "front.h"

#define CORE_FILE "libxroce-core.so"
#define RUNTIME_SLACK_NS 4000000UL

uint32_t epoch = 1;
THREAD_LOCAL uint32_t thread_epoch;

/* The lock guards the rest. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char core_path[PATH_MAX];
static void *core;
static bool tried, ancestor_loaded;
static struct verbs_context context_template;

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
	tried = false;
	epoch++;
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
	pthread_atfork(before_fork, after_fork, in_child);

	install_device_ops(&context_template);
	install_memory_ops(&context_template);
	install_cq_ops(&context_template);
	install_qp_ops(&context_template);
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
	((__typeof__(&coreStart))dlsym(library, "coreStart"))(&context_template, epoch);
	return library;
}

/*
 * Go's threads inherit the signal mask and the CPUs of the thread that loads it.
 * They must take none of the program's signals, and must not be confined to a CPU
 * on which it spins. Go also raises the limit on descriptors, which select(2) minds.
 *
 * They inherit the timer slack too. Go's monitor takes a thread that is back in the
 * program for one that is blocked, and would wake every 20 us to look at it.
 */
static void load_core(void)
{
	cpu_set_t cpus, all_cpus;
	sigset_t signals, all_signals;
	struct rlimit files;
	int slack = prctl(PR_GET_TIMERSLACK);
	bool has_cpus = sched_getaffinity(0, sizeof(cpus), &cpus) == 0;

	memset(&all_cpus, 0xff, sizeof(all_cpus));
	sigfillset(&all_signals);
	pthread_sigmask(SIG_SETMASK, &all_signals, &signals);
	getrlimit(RLIMIT_NOFILE, &files);
	if (has_cpus)
		sched_setaffinity(0, sizeof(all_cpus), &all_cpus);
	prctl(PR_SET_TIMERSLACK, RUNTIME_SLACK_NS);

	core = open_core();

	prctl(PR_SET_TIMERSLACK, slack);
	if (has_cpus)
		sched_setaffinity(0, sizeof(cpus), &cpus);
	setrlimit(RLIMIT_NOFILE, &files);
	pthread_sigmask(SIG_SETMASK, &signals, NULL);
}

void *resolve_entry(struct entry *entry)
{
	void *library;
	int cancellable;

	pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellable);
	if (thread_epoch != epoch)
		protect_from_signals();
	pthread_mutex_lock(&lock);
	if (!tried)
		load_core();
	tried = true;
	library = core;
	pthread_mutex_unlock(&lock);
	pthread_setcancelstate(cancellable, NULL);
	if (!library)
		return NULL;

	if (thread_epoch != epoch)
		((__typeof__(&coreAdoptThread))dlsym(library, "coreAdoptThread"))();
	thread_epoch = epoch;
	entry->function = dlsym(library, entry->name);
	entry->epoch = epoch;
	return entry->function;
}
