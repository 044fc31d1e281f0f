/* Sums a vector over all ranks, and has every rank check every sum. */
#include <mpi.h>
#include <stdio.h>

enum {
	LENGTH = 1 << 17
};

static long own[LENGTH], sums[LENGTH];

int main(int argc, char **argv)
{
	int rank, ranks, rank_on_host, first, hosts, wrong = 0, all_wrong;
	MPI_Comm host;

	MPI_Init(&argc, &argv);
	MPI_Comm_rank(MPI_COMM_WORLD, &rank);
	MPI_Comm_size(MPI_COMM_WORLD, &ranks);
	MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
	MPI_Comm_rank(host, &rank_on_host);
	first = rank_on_host == 0;
	MPI_Allreduce(&first, &hosts, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);

	for (long i = 0; i < LENGTH; i++)
		own[i] = (i + 1) * (rank + 1);
	MPI_Allreduce(own, sums, LENGTH, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
	for (long i = 0; i < LENGTH; i++)
		wrong += sums[i] != (i + 1) * ranks * (ranks + 1) / 2;

	MPI_Allreduce(&wrong, &all_wrong, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
	if (rank == 0)
		printf("%d ranks on %d hosts, %d wrong sums\n", ranks, hosts, all_wrong);
	MPI_Finalize();
	return all_wrong != 0;
}
