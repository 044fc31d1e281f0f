/* SPDX-License-Identifier: MIT */
#pragma once

#include <linux/bpf.h>

#include <bpf/bpf_helpers.h>

#include "record.h"
#include "state.h"

#define MAP(name, kind, key_type, value_type, entries)                                             \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_##kind);                                                 \
		__type(key, key_type);                                                             \
		__type(value, value_type);                                                         \
		__uint(max_entries, entries);                                                      \
	} name SEC(".maps")

MAP(xr_device, ARRAY, __u32, struct device, 1);
MAP(xr_owners, ARRAY, __u32, struct owner, MAX_CONTEXTS);
MAP(xr_addresses, HASH, struct gid, struct address, MAX_ADDRESSES);
MAP(xr_groups, HASH, struct gid, struct group, MAX_GROUPS);
MAP(xr_counters, PERCPU_ARRAY, __u32, struct counters, 1);
/* The sum of the counters of contexts that have ended. */
MAP(xr_ended, ARRAY, __u32, struct library_counters, 1);

struct {
	__uint(type, BPF_MAP_TYPE_ARRAY);
	__uint(map_flags, BPF_F_MMAPABLE);
	__type(key, __u32);
	__type(value, struct pauses);
	__uint(max_entries, 1);
} xr_pauses SEC(".maps");

/* Each context has its own inner map in each of the rest. */
#define PER_CONTEXT(name, inner, per_context)                                                      \
	struct {                                                                                   \
		__uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS);                                          \
		__type(key, __u32);                                                                \
		__uint(max_entries, MAX_CONTEXTS *(per_context));                                  \
		__array(values, struct inner);                                                     \
	} name SEC(".maps")

#define SHARED_ARRAY(name, value_type, entries, flags)                                             \
	struct name {                                                                              \
		__uint(type, BPF_MAP_TYPE_ARRAY);                                                  \
		__uint(map_flags, BPF_F_MMAPABLE | (flags));                                       \
		__type(key, __u32);                                                                \
		__type(value, value_type);                                                         \
		__uint(max_entries, entries);                                                      \
	}

struct page_bytes {
	__u8 bytes[PAGE_BYTES];
};

SHARED_ARRAY(context_array, struct context, 1, 0);
SHARED_ARRAY(qp_array, struct qp, MAX_QPS, 0);
SHARED_ARRAY(key_array, struct key, MAX_KEYS, 0);
/* A QP's own queue has the QP's index. The SRQs follow. */
SHARED_ARRAY(recv_queue_array, struct recv_queue, MAX_QPS + MAX_SRQS, 0);
SHARED_ARRAY(segment, struct page_bytes, 1, BPF_F_INNER_MAP);
SHARED_ARRAY(inbox_array, struct inbox, 1, 0);

/* Its entries say nothing. Writing one is how the responder wakes a thread. */
struct doorbell {
	__uint(type, BPF_MAP_TYPE_RINGBUF);
	__uint(max_entries, DOORBELL_BYTES);
};

PER_CONTEXT(xr_contexts, context_array, 1);
PER_CONTEXT(xr_qps, qp_array, 1);
PER_CONTEXT(xr_keys, key_array, 1);
PER_CONTEXT(xr_recv_queues, recv_queue_array, 1);
PER_CONTEXT(xr_memory, segment, MAX_SEGMENTS);
PER_CONTEXT(xr_inboxes, inbox_array, 1);
PER_CONTEXT(xr_doorbells, doorbell, 1);

static __always_inline void *element(void *map, __u32 index)
{
	return bpf_map_lookup_elem(map, &index);
}

static __always_inline void *inner_element(void *outer, __u32 slot, __u32 index)
{
	void *inner = element(outer, slot);

	return inner ? element(inner, index) : NULL;
}

#define COUNT_BY(field, n)                                                                         \
	({                                                                                         \
		struct counters *counters = element(&xr_counters, 0);                              \
		if (counters)                                                                      \
			counters->field += (n);                                                    \
	})
#define COUNT(field) COUNT_BY(field, 1)
