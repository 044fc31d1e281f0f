/* Opens a device that has no agent yet, and requires that starting one leaves no trace. */
#include <errno.h>
#include <infiniband/verbs.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define REQUIRE(condition)                                                                         \
	if (!(condition)) {                                                                        \
		fprintf(stderr, "line %d: %s\n", __LINE__, #condition);                            \
		exit(1);                                                                           \
	}

int main(void)
{
	struct ibv_device **devices;
	sigset_t before, after;
	int inherited[2];

	sigemptyset(&before);
	sigaddset(&before, SIGCHLD);
	REQUIRE(sigprocmask(SIG_SETMASK, &before, NULL) == 0);
	REQUIRE(pipe(inherited) == 0);

	devices = ibv_get_device_list(NULL);
	REQUIRE(devices && devices[0] && ibv_open_device(devices[0]));

	REQUIRE(sigpending(&after) == 0 && !sigismember(&after, SIGCHLD));
	REQUIRE(waitpid(-1, NULL, WNOHANG | __WALL) == -1 && errno == ECHILD);
	REQUIRE(sigprocmask(SIG_SETMASK, NULL, &after) == 0);
	for (int number = 1; number < SIGRTMIN; number++)
		REQUIRE(sigismember(&before, number) == sigismember(&after, number));

	/* The agent runs now, and must not hold this pipe open. */
	struct pollfd reader = {.fd = inherited[0]};

	close(inherited[1]);
	REQUIRE(poll(&reader, 1, 0) == 1 && reader.revents == POLLHUP);
	return 0;
}
