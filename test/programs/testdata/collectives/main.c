/* Runs the common collectives on small and large vectors. Every rank checks every element. */
#include <mpi.h>
#include <stdio.h>

enum {
	LONGEST = 1 << 17,
	MOST_RANKS = 4,
};

static long own[MOST_RANKS * LONGEST], result[MOST_RANKS * LONGEST];
static int rank, ranks;

static long element(int of_rank, long i)
{
	return (i + 1) * (of_rank + 1);
}

static int count_wrong(int length)
{
	int wrong = 0;

	for (long i = 0; i < ranks * length; i++)
		own[i] = element(rank, i);

	MPI_Allreduce(own, result, length, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (long i = 0; i < length; i++)
		wrong += result[i] != (i + 1) * ranks * (ranks + 1) / 2;

	MPI_Allgather(own, length, MPI_LONG, result, length, MPI_LONG, MPI_COMM_WORLD);
	for (long i = 0; i < ranks * length; i++)
		wrong += result[i] != element(i / length, i % length);

	MPI_Alltoall(own, length, MPI_LONG, result, length, MPI_LONG, MPI_COMM_WORLD);
	for (long i = 0; i < ranks * length; i++)
		wrong += result[i] != element(i / length, rank * length + i % length);

	MPI_Bcast(own, length, MPI_LONG, ranks - 1, MPI_COMM_WORLD);
	for (long i = 0; i < length; i++)
		wrong += own[i] != element(ranks - 1, i);

	MPI_Barrier(MPI_COMM_WORLD);
	return wrong;
}

static int count_hosts(void)
{
	int rank_on_host, first, hosts;
	MPI_Comm host;

	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	MPI_Comm_rank(host, &rank_on_host);
	first = rank_on_host == 0;
	MPI_Allreduce(&first, &hosts, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	return hosts;
}

int main(int argc, char **argv)
{
	char library[MPI_MAX_LIBRARY_VERSION_STRING];
	int hosts, wrong, all_wrong, length;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	if (ranks > MOST_RANKS)
		MPI_Abort(MPI_COMM_WORLD, 1);
	hosts = count_hosts();
	wrong = count_wrong(3);
	wrong += count_wrong(LONGEST);
	MPI_Allreduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	MPI_Get_library_version(library, &length);
	if (rank == 0)
		printf("%s\n%d ranks on %d hosts, %d wrong\n", library, ranks, hosts, all_wrong);
	MPI_Finalize();
	return all_wrong != 0;
}
