/*
 * Work on registered memory that the program has since given up. It must fail, harm
 * nothing, and leave the rest of the MR working, whatever the program does with signals.
 */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <malloc.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include "checks.h"

enum {
	/* The first half of an MR is kept, and the second lost. */
	HALF = 1 << 19,
	WHOLE = 2 * HALF,
	READ_WRITE = PROT_READ | PROT_WRITE,
	ANONYMOUS = MAP_PRIVATE | MAP_ANONYMOUS,
	/* What the later mapping holds, and what the peer's buffer does. */
	SECRET = 0x5e,
	PEERS = 0x11,
};

static int file;

static char *map(void *at, size_t size, int flags, int fd)
{
	char *memory = mmap(at, size, READ_WRITE, flags, fd, 0);

	REQUIRE(memory != MAP_FAILED);
	return memory;
}

static char *from_mmap(void)
{
	return map(NULL, WHOLE, ANONYMOUS, -1);
}

static char *from_file(void)
{
	REQUIRE((file = memfd_create("registered", 0)) >= 0 && !ftruncate(file, WHOLE));
	return map(NULL, WHOLE, MAP_SHARED, file);
}

static char *from_malloc(void)
{
	return malloc(WHOLE);
}

static char *from_brk(void)
{
	sbrk(-(uintptr_t)sbrk(0) % getpagesize());
	return sbrk(WHOLE);
}

/* Each of these returns the memory, if any, that the MR must no longer reach. */

static char *unmap(char *memory)
{
	REQUIRE(!munmap(memory + HALF, HALF));
	return NULL;
}

static char *replace(char *memory)
{
	return map(memory + HALF, HALF, ANONYMOUS | MAP_FIXED, -1);
}

static char *allocate_again(char *memory)
{
	free(memory);
	return (char *)malloc(WHOLE) + HALF;
}

static char *move_away(char *memory)
{
	char *moved = mremap(memory + HALF, HALF, HALF, MREMAP_MAYMOVE | MREMAP_FIXED, from_mmap());

	REQUIRE(moved != MAP_FAILED);
	return moved;
}

static char *move_over(char *memory)
{
	REQUIRE(mremap(from_mmap(), HALF, HALF, MREMAP_MAYMOVE | MREMAP_FIXED, memory + HALF) ==
		memory + HALF);
	return memory + HALF;
}

static char *shrink(char *memory)
{
	REQUIRE(sbrk(-HALF) == memory + WHOLE);
	return NULL;
}

static char *shrink_and_grow(char *memory)
{
	shrink(memory);
	return sbrk(HALF);
}

static char *protect(char *memory)
{
	REQUIRE(!mprotect(memory + HALF, HALF, PROT_NONE));
	return NULL;
}

static char *truncate_file(char *memory)
{
	REQUIRE(!ftruncate(file, HALF) && !close(file));
	return NULL;
}

static const struct loss {
	const char *name;
	char *(*obtain)(void);
	char *(*lose)(char *memory);
} losses[] = {
	{"munmap", from_mmap, unmap},
	{"MAP_FIXED", from_mmap, replace},
	{"MAP_FIXED over a file", from_file, replace},
	{"free and malloc", from_malloc, allocate_again},
	{"mremap away", from_mmap, move_away},
	{"mremap over", from_mmap, move_over},
	{"brk", from_brk, shrink},
	{"brk and back", from_brk, shrink_and_grow},
	{"mprotect", from_mmap, protect},
	{"ftruncate", from_file, truncate_file},
};

static const struct work {
	const char *name;
	enum ibv_wr_opcode opcode;
	uint32_t offset, length;
	/* The MR's owner posts it, from or into the lost memory. */
	bool own;
} works[] = {
	{"WRITE", IBV_WR_RDMA_WRITE, HALF, 8},
	{"WRITE across the edge", IBV_WR_RDMA_WRITE, HALF - SIZE / 2, SIZE},
	{"READ", IBV_WR_RDMA_READ, HALF, 8},
	{"READ across the edge", IBV_WR_RDMA_READ, HALF - SIZE / 2, SIZE},
	{"fetch and add", IBV_WR_ATOMIC_FETCH_AND_ADD, HALF, 8},
	{"SEND", IBV_WR_SEND, HALF, SIZE},
	{"own WRITE", IBV_WR_RDMA_WRITE, HALF, SIZE, true},
	{"own READ", IBV_WR_RDMA_READ, HALF, SIZE, true},
};

static void start_work(const struct work *work, struct end *peer, struct end *owner,
		       const struct ibv_mr *mr)
{
	struct ibv_sge lost = {(uintptr_t)mr->addr + work->offset, work->length, mr->lkey};
	struct ibv_sge sound = {(uintptr_t)peer->bytes, work->length, peer->mr->lkey};
	struct ibv_recv_wr *bad_receive, receive = {.sg_list = &lost, .num_sge = 1};
	struct ibv_send_wr *bad, wr = {.num_sge = 1, .send_flags = IBV_SEND_SIGNALED};
	uint32_t rkey = work->own ? peer->mr->rkey : mr->rkey;
	uint64_t remote = work->own ? sound.addr : lost.addr;

	wr.opcode = work->opcode;
	wr.sg_list = work->own ? &lost : &sound;
	if (work->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD)
		wr.wr.atomic = (__typeof__(wr.wr.atomic)){remote, 1, 0, rkey};
	else
		wr.wr.rdma = (__typeof__(wr.wr.rdma)){remote, rkey};
	if (work->opcode == IBV_WR_SEND)
		REQUIRE(!ibv_post_recv(owner->qp, &receive, &bad_receive));
	REQUIRE(!ibv_post_send(work->own ? owner->qp : peer->qp, &wr, &bad));
}

/* XDP may acknowledge a SEND before it is placed, so only its receiver is sure to be told. */
static void require_failure(const struct work *work, struct end *peer, struct end *owner)
{
	if (work->own || work->opcode == IBV_WR_SEND)
		REQUIRE_EQUAL(await_completion(owner).status, IBV_WC_LOC_PROT_ERR);
	else
		REQUIRE_EQUAL(await_completion(peer).status, IBV_WC_REM_ACCESS_ERR);
}

static void try_loss(const struct loss *loss, struct end *peer, struct end *owner)
{
	char *memory = loss->obtain(), *later;
	struct ibv_mr *mr = ibv_reg_mr(owner->pd, memory, WHOLE, ALL_ACCESS);

	REQUIRE(mr);
	if ((later = loss->lose(memory)))
		memset(later, SECRET, HALF);
	for (const struct work *work = works; work < works + COUNT(works); work++) {
		describe("%s after %s", work->name, loss->name);
		memset(peer->bytes, PEERS, SIZE);
		start_work(work, peer, owner, mr);
		require_failure(work, peer, owner);
		REQUIRE(!memchr(peer->bytes, SECRET, SIZE));
		REQUIRE(!later || (later[0] == SECRET && !memcmp(later, later + 1, HALF - 1)));
		reconnect_ends(peer, owner);
	}
	describe("the rest of the MR after %s", loss->name);
	if (loss->obtain != from_malloc)
		verify_transfer(peer, mr);
	REQUIRE(!ibv_dereg_mr(mr));
}

static void try_losses(void (*once_loaded)(void))
{
	struct end peer, owner;

	/* Large blocks are mappings of their own, and small ones leave the break to from_brk. */
	REQUIRE(mallopt(M_MMAP_THRESHOLD, HALF) && mallopt(M_TOP_PAD, HALF));
	open_ends(&peer, &owner);
	verify_transfer(&peer, owner.mr);
	once_loaded();
	for (size_t i = 0; i < COUNT(losses); i++)
		try_loss(&losses[i], &peer, &owner);
}

static void refuse_userfaultfd(void)
{
	struct sock_filter filter[] = {
		BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
		BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_userfaultfd, 0, 1),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
		BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
	};

	REQUIRE(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0));
	REQUIRE(!prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
		       &(struct sock_fprog){COUNT(filter), filter}));
	REQUIRE(syscall(SYS_userfaultfd, 0) == -1 && errno == EPERM);
}

static void on_fault(int number)
{
	REQUIRE(!"the program saw a fault");
}

static void keep_signals(void)
{
}

static void catch_faults(void)
{
	REQUIRE(!sigaction(SIGSEGV, &(struct sigaction){.sa_handler = on_fault}, NULL));
	REQUIRE(signal(SIGBUS, on_fault) != SIG_ERR);
}

static void disown_faults(void)
{
	sigset_t all;

	sigfillset(&all);
	REQUIRE(signal(SIGSEGV, SIG_DFL) != SIG_ERR && sysv_signal(SIGBUS, SIG_IGN) != SIG_ERR);
	REQUIRE(!sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL));
	REQUIRE(!pthread_sigmask(SIG_SETMASK, &all, NULL));
}

static void try_losses_in_child(void)
{
	try_losses(catch_faults);
}

#define WITH_AND_WITHOUT_USERFAULTFD(name, statement)                                              \
	CHECK(name)                                                                                \
	{                                                                                          \
		statement;                                                                         \
	}                                                                                          \
	CHECK(name##_under_seccomp)                                                                \
	{                                                                                          \
		refuse_userfaultfd();                                                              \
		statement;                                                                         \
	}

WITH_AND_WITHOUT_USERFAULTFD(lost_memory, try_losses(keep_signals))
WITH_AND_WITHOUT_USERFAULTFD(lost_memory_early_handler, catch_faults(); try_losses(keep_signals))
WITH_AND_WITHOUT_USERFAULTFD(lost_memory_late_handler, try_losses(catch_faults))
WITH_AND_WITHOUT_USERFAULTFD(lost_memory_early_block, disown_faults(); try_losses(keep_signals))
WITH_AND_WITHOUT_USERFAULTFD(lost_memory_late_block, try_losses(disown_faults))
WITH_AND_WITHOUT_USERFAULTFD(lost_memory_forked, open_end();
			     REQUIRE_EQUAL(status_of(try_losses_in_child), 0))

CHECK(on_demand_follows_addresses)
{
	char *memory = from_mmap();
	struct end peer, owner;
	struct ibv_mr *mr;

	open_ends(&peer, &owner);
	REQUIRE(mr = ibv_reg_mr(owner.pd, memory, WHOLE, ALL_ACCESS | IBV_ACCESS_ON_DEMAND));
	map(memory, WHOLE, ANONYMOUS | MAP_FIXED, -1);
	verify_transfer(&peer, mr);
	protect(memory);
	start_work(&works[0], &peer, &owner, mr);
	require_failure(&works[0], &peer, &owner);
}
