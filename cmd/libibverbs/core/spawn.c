/*
 * Starts an agent unseen by the program, which real libibverbs never gives a child.
 * A clone with no exit signal raises no SIGCHLD and escapes wait(), but only until it
 * calls exec. So it leaves that to a child of its own.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
	REPORT_FD = 3,
	STACK_BYTES = 32 << 10
};

struct job {
	const char *path;
	char **args;
	posix_spawn_file_actions_t files;
	posix_spawnattr_t attributes;
	int error;
};

static int spawn_and_wait(void *argument)
{
	struct job *job = argument;
	/* The agent must not preload this library. */
	char *environment[] = {NULL};
	pid_t child;

	job->error = posix_spawn(&child, job->path, &job->files, &job->attributes, job->args,
				 environment);
	if (!job->error)
		syscall(SYS_wait4, child, NULL, 0, NULL);
	return 0;
}

/* Returns 0 or an errno. */
__attribute__((visibility("hidden"))) int run_unseen(const char *path, char **args, int report)
{
	struct job job = {.path = path, .args = args};
	_Alignas(16) char stack[STACK_BYTES];
	uint64_t all = ~0ULL, mask;
	sigset_t none;
	pid_t go_between;

	sigemptyset(&none);
	posix_spawn_file_actions_init(&job.files);
	job.error = posix_spawn_file_actions_adddup2(&job.files, report, REPORT_FD);
	posix_spawnattr_init(&job.attributes);
	posix_spawnattr_setsigmask(&job.attributes, &none);
	posix_spawnattr_setflags(&job.attributes, POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK);
	if (!job.error) {
		/* The clone shares the program's memory, so it must run none of its handlers. */
		syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, &mask, sizeof(mask));
		go_between =
			clone(spawn_and_wait, stack + sizeof(stack), CLONE_VM | CLONE_VFORK, &job);
		if (go_between < 0)
			job.error = errno;
		else
			syscall(SYS_wait4, go_between, NULL, __WCLONE, NULL);
		syscall(SYS_rt_sigprocmask, SIG_SETMASK, &mask, NULL, sizeof(mask));
	}
	posix_spawnattr_destroy(&job.attributes);
	posix_spawn_file_actions_destroy(&job.files);
	return job.error;
}
