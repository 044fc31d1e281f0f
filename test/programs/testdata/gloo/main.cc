// gloo RANK RANKS FOLDER: sums a vector over all ranks on Gloo's ibverbs transport,
// and checks every sum. The ranks find each other through the folder.
#include <cstdlib>
#include <iostream>
#include <vector>

#include <gloo/allreduce_halving_doubling.h>
#include <gloo/allreduce_ring_chunked.h>
#include <gloo/rendezvous/context.h>
#include <gloo/rendezvous/file_store.h>
#include <gloo/transport/ibverbs/device.h>

template <template <typename> class Allreduce>
static long count_wrong(const std::shared_ptr<gloo::Context> &context)
{
	const long length = 1 << 17, rounds = 5, ranks = context->size;
	// Gloo does not wait for its last notifications, and aborts if their buffers go first.
	auto &vector = *new std::vector<long>(length);
	auto &allreduce = *new Allreduce<long>(context, {vector.data()}, length);
	long wrong = 0;

	for (long round = 0; round < rounds; round++) {
		for (long i = 0; i < length; i++)
			vector[i] = (i + round) * (context->rank + 1);
		allreduce.run();
		for (long i = 0; i < length; i++)
			wrong += vector[i] != (i + round) * ranks * (ranks + 1) / 2;
	}
	return wrong;
}

int main(int argc, char **argv)
{
	auto device = gloo::transport::ibverbs::CreateDevice({"xroce_xr0", 1, 0});
	auto context =
		std::make_shared<gloo::rendezvous::Context>(std::stoi(argv[1]), std::stoi(argv[2]));
	gloo::rendezvous::FileStore store(argv[3]);

	context->connectFullMesh(store, device);
	long wrong = count_wrong<gloo::AllreduceRingChunked>(context);
	wrong += count_wrong<gloo::AllreduceHalvingDoubling>(context);
	std::cout << wrong << " wrong" << std::endl;

	// A rank that left early would fail the last messages of the others.
	store.set(std::string("done") + argv[1], {'y'});
	for (int rank = 0; rank < context->size; rank++)
		store.wait({"done" + std::to_string(rank)});
	std::_Exit(wrong != 0);
}
