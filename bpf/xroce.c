// SPDX-License-Identifier: MIT
//go:build ignore

/* The BPF object: the rules in core/, and each hook that hands them packets. */
#include "allowed.h"
#include "census.h"
#include "process.h"
#include "tc.h"
#include "xdp.h"

char LICENSE[] SEC("license") = "Dual MIT/GPL";

/* Clang describes a type in full only if a variable uses it. Go's types come from that. */
#define DESCRIBE(kind, name) const kind name *described_##name __attribute__((unused))
DESCRIBE(enum, accepts);
DESCRIBE(enum, access);
DESCRIBE(enum, action);
DESCRIBE(enum, extension);
DESCRIBE(enum, fault);
DESCRIBE(enum, flag);
DESCRIBE(enum, limit);
DESCRIBE(enum, liveness);
DESCRIBE(enum, notice);
DESCRIBE(enum, operation);
DESCRIBE(enum, receive_kind);
DESCRIBE(enum, reply);
DESCRIBE(enum, routing);
DESCRIBE(enum, wake);
DESCRIBE(enum, wire);
DESCRIBE(struct, captured);
DESCRIBE(struct, context);
DESCRIBE(struct, in_train);
DESCRIBE(struct, inbox);
DESCRIBE(struct, key);
DESCRIBE(struct, page_bytes);
DESCRIBE(struct, qp);
DESCRIBE(struct, recv_queue);
DESCRIBE(struct, ticket);
DESCRIBE(struct, train);
