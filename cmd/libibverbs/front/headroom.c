/*
 * Go's runtime aborts when it cannot map memory. So some address space is held back,
 * and given up when the runtime meets a limit. Until all of it is held again, the
 * calls that make objects fail, and what is left serves the objects that exist.
 */
#include <stdio.h>
#include <sys/mman.h>

#include "signals.h"

enum {
	/* Together they hold the largest CQ, in whole arenas of Go's heap. */
	PIECES = 16,
	PIECE_MIB = 32,
	/* What the runtime reserves as it starts, with a stack and a malloc arena for each thread.
	 */
	RUNTIME_MIB = 2560,
};

static void *_Atomic pieces[PIECES];
static _Atomic bool spent, warned;

static void *reserve(size_t mib)
{
	void *space = mmap(NULL, mib << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	return space == MAP_FAILED ? NULL : space;
}

static bool has_room(size_t mib)
{
	void *space = reserve(mib);

	return space && !munmap(space, mib << 20);
}

static bool spend_piece(void)
{
	for (int i = 0; i < PIECES; i++) {
		void *piece = atomic_exchange(&pieces[i], NULL);

		if (piece) {
			munmap(piece, PIECE_MIB << 20);
			return spent = true;
		}
	}
	return false;
}

static bool hold_pieces(void)
{
	spent = false;
	for (int i = 0; i < PIECES; i++) {
		void *none = NULL, *piece;

		if (pieces[i])
			continue;
		piece = reserve(PIECE_MIB);
		if (!piece) {
			spent = true;
			return false;
		}
		if (!atomic_compare_exchange_strong(&pieces[i], &none, piece))
			munmap(piece, PIECE_MIB << 20);
	}
	return true;
}

int check_address_space(void)
{
	enum {
		NEEDED_MIB = RUNTIME_MIB + PIECES * PIECE_MIB
	};

	if (has_room(NEEDED_MIB))
		return 0;
	fprintf(stderr, "xroce: the library reserves %d MiB of address space; raise `ulimit -v`\n",
		NEEDED_MIB);
	return ENOMEM;
}

void hold_headroom(void)
{
	hold_pieces();
}

int restore_headroom(void)
{
	if (!spent || hold_pieces())
		return 0;
	if (!atomic_exchange(&warned, true))
		fputs("xroce: the process is out of address space; raise `ulimit -v`\n", stderr);
	return ENOMEM;
}

bool make_room_for_stack(void)
{
	return !has_room(PIECE_MIB) && spend_piece();
}

void *xroce_core_mmap(void *addr, size_t length, int protection, int flags, int fd, off_t offset)
{
	void *memory;

	do
		memory = mmap(addr, length, protection, flags, fd, offset);
	while (memory == MAP_FAILED && errno == ENOMEM && spend_piece());
	return memory;
}

void *xroce_core_malloc(size_t size)
{
	void *memory;

	do
		memory = malloc(size);
	while (!memory && spend_piece());
	return memory;
}
