/* SPDX-License-Identifier: MIT */
/*
 * For an agent that takes over. Before Linux 6.8, a look into an array of maps from user
 * space waits for an RCU grace period, and there are 70,000 places to look.
 */
#pragma once

#include "core/maps.h"

/* Returns whether the slot, which is all of the packet, has any map. */
SEC("socket")
int xroce_census(struct __sk_buff *skb)
{
	__u32 slot;

	if (bpf_skb_load_bytes(skb, 0, &slot, sizeof(slot)))
		return 1;
	for (__u32 segment = 0; segment < MAX_SEGMENTS; segment++)
		if (element(&xr_memory, slot * MAX_SEGMENTS + segment))
			return 1;
	return element(&xr_contexts, slot) || element(&xr_qps, slot) || element(&xr_keys, slot) ||
	       element(&xr_recv_queues, slot) || element(&xr_inboxes, slot) ||
	       element(&xr_doorbells, slot);
}
