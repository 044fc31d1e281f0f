// Package bpf holds the responder and the Go types generated from its records. The
// rules are in core, xdp.h hands them the frames of an interface, and process.h
// the packets in a process's memory. Use packages
// loader and maps, which give the types their meaning.
package bpf

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel -no-global-types -output-stem xroce -type accepts -type access -type action -type extension -type fault -type flag -type limit -type liveness -type notice -type operation -type receive_kind -type reply -type routing -type wake -type address -type captured -type context -type counters -type device -type firewall -type firewall_counters -type gid -type group -type inbox -type key -type library_counters -type opcode -type owner -type path -type pauses -type qp -type qp_failure -type qp_report -type receive -type record -type recv_queue -type responder -type ticket -type in_train -type train XDP xroce.c -- -O2 -mcpu=v3 -Wall -Werror -fdebug-compilation-dir=. -idirafter /usr/include/x86_64-linux-gnu -idirafter /usr/include/aarch64-linux-gnu
//go:generate go run ./abi/generate xroce_bpfel.o abi/constants.go wire limit
