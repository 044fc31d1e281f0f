/* SPDX-License-Identifier: MIT */
/*
 * The host's firewall decides whom a hook serves. While the namespace has rules, a hook
 * passes a peer's packets to the kernel until one has come through netfilter, to the socket
 * filter of allowed.h. That delivers each such packet, so none is lost, and the hook waits
 * for those under way, so none is overtaken. The agent starts a new epoch when the rules
 * change, and from time to time, and every peer is then looked at again.
 */
#pragma once

#include "parse.h"

enum {
	MAX_PEERS = 8192,
	/* Flows of one peer, by source port, seldom wait for each other's packets. */
	FLOW_LANES = 8,
	/* Packets that have been under way for so long were dropped. */
	PASSAGE_NS = 250 * 1000 * 1000,
};

/* The agent writes this. */
struct firewall {
	/* Never 0 while filtering. */
	__u32 epoch;
	/* Whether the namespace has any rules. */
	bool filtering;
	/* Whether the socket filter is in place, for as long as the agent lives. */
	bool listening;
};

struct firewall_counters {
	__u64 passed, allowed;
};

struct peer_ends {
	struct gid source, dest;
};

struct peer {
	/* The last epochs in which a packet was passed to the kernel, and came through. */
	__u32 asked, allowed;
	__s32 under_way[FLOW_LANES];
	/* When each of those was last 0. */
	__u64 idle_at[FLOW_LANES];
	__u32 vlan;
};

MAP(xr_firewall, ARRAY, __u32, struct firewall, 1);
MAP(xr_fw_counters, PERCPU_ARRAY, __u32, struct firewall_counters, 1);
MAP(xr_peers, LRU_HASH, struct peer_ends, struct peer, MAX_PEERS);
/* The IPv4 addresses of the host's other interfaces, from which the kernel takes nothing. */
MAP(xr_siblings, HASH, struct gid, __u32, MAX_ADDRESSES);

_Static_assert(__builtin_offsetof(struct envelope, dest) ==
		       __builtin_offsetof(struct envelope, source) + sizeof(struct gid),
	       "an envelope holds a struct peer_ends");

static __always_inline struct peer *find_peer(const struct packet *p)
{
	return bpf_map_lookup_elem(&xr_peers, &p->envelope.source);
}

static __always_inline __u64 flow_lane(const struct packet *p)
{
	const __u8 *port = p->datagram + bth_offset(p->envelope.ipv6) - UDP_LEN;

	return AT_MOST((port[0] ^ port[1]) % FLOW_LANES, FLOW_LANES - 1);
}

static __always_inline bool agent_is_alive(void)
{
	const struct context *context = inner_element(&xr_contexts, AGENT_SLOT, 0);

	return context && !(READ_ONCE(context->liveness) & OWNER_DIED);
}

/*
 * With no agent, no packet can be looked at, and the last verdict stands. A peer that has
 * none can reach only the QPs that a program has connected to it.
 */
static __always_inline bool last_verdict(const struct packet *p, const struct peer *peer)
{
	if (peer)
		return peer->allowed == peer->asked;
	return p->datagram[bth_offset(p->envelope.ipv6)] >> 5 != SERVICE_UD;
}

/* Is firewall_allows for a peer that it has not allowed in this epoch, or has yet to meet. */
STAGE look_at_peer(struct packet *p, struct peer *peer, __u32 vlan, __u32 packets)
{
	NOT_NULL(p);

	static const struct peer stranger;
	const struct firewall *firewall = element(&xr_firewall, 0);
	struct firewall_counters *counters = element(&xr_fw_counters, 0);
	/* Linux 6.1 takes no key from behind a stage's argument. */
	struct peer_ends ends = {p->envelope.source, p->envelope.dest};
	__u64 lane = flow_lane(p), at;
	__s32 under_way;
	bool attended;

	if (!firewall || !counters || bpf_map_lookup_elem(&xr_siblings, &ends.source))
		return true;
	attended = firewall->listening && agent_is_alive();
	if (!attended && last_verdict(p, peer))
		return true;
	counters->passed += packets;
	if (!attended)
		return false;
	if (!peer) {
		bpf_map_update_elem(&xr_peers, &ends, &stranger, BPF_NOEXIST);
		if (!(peer = bpf_map_lookup_elem(&xr_peers, &ends)))
			return false;
	}
	at = bpf_ktime_get_ns();
	under_way = READ_ONCE(peer->under_way[lane]);
	if (under_way <= 0 || (__s64)(at - peer->idle_at[lane]) > PASSAGE_NS) {
		__sync_val_compare_and_swap(&peer->under_way[lane], under_way, 0);
		peer->idle_at[lane] = at;
	}
	peer->vlan = vlan;
	peer->asked = firewall->epoch;
	__sync_fetch_and_add(&peer->under_way[lane], packets);
	return false;
}

/*
 * Whether the hook may serve the datagram, or the train of so many packets, that has been
 * opened. If not, the hook must pass it to the kernel as it is.
 */
static __always_inline bool firewall_allows(struct packet *p, __u32 vlan, __u32 packets)
{
	const struct firewall *firewall = element(&xr_firewall, 0);
	struct peer *peer;

	if (!firewall || !firewall->filtering || p->envelope.local)
		return true;
	peer = find_peer(p);
	if (peer && peer->allowed == firewall->epoch &&
	    READ_ONCE(peer->under_way[flow_lane(p)]) <= 0)
		return true;
	return look_at_peer(p, peer, vlan, packets);
}

/* Follows the delivery of packets that have come through netfilter. */
static __always_inline void note_allowed(const struct packet *p, struct peer *peer, __u32 packets)
{
	struct firewall_counters *counters = element(&xr_fw_counters, 0);

	if (counters)
		counters->allowed += packets;
	peer->allowed = peer->asked;
	__sync_fetch_and_sub(&peer->under_way[flow_lane(p)], packets);
}
