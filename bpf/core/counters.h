/* SPDX-License-Identifier: MIT */
/* The names of these fields are the names that "xroce stats" prints. */
#pragma once

#include <linux/types.h>

/* Per CPU, for the whole device. */
struct counters {
	__u64 rx_packets;
	__u64 rx_bytes;
	__u64 tx_packets;
	__u64 tx_bytes;
	__u64 placed_in_xdp;
	__u64 answered_in_xdp;
	__u64 passed_to_library;
	__u64 ce_marked;
	__u64 cnp_received;
	__u64 duplicate_requests;
	/* Trains, and packets that followed them, given to a socket. */
	__u64 steered;
	__u64 early_kept;
	__u64 rx_bundled;
	__u64 pause_frames;
	__u64 capture_missed;

	__u64 nak_sequence;
	__u64 nak_rnr;
	__u64 nak_invalid_request;
	__u64 nak_remote_access;
	__u64 nak_remote_operation;

	__u64 drop_bad_ip_header;
	__u64 drop_bad_length;
	__u64 drop_bad_icrc;
	__u64 drop_bad_version;
	__u64 drop_unknown_qp;
	__u64 drop_qp_state;
	__u64 drop_wrong_service;
	__u64 drop_bad_pkey;
	__u64 drop_bad_qkey;
	__u64 drop_wrong_peer;
	__u64 drop_bad_ticket;
	__u64 drop_lock_busy;
	__u64 drop_out_of_sequence;
	__u64 drop_stale_duplicate;
	__u64 drop_no_receive;
	__u64 drop_invalid_unreliable;
	__u64 drop_inbox_full;
	__u64 drop_bad_state;
};

/* Per context. The library writes them, and the agent adds them to the device's. */
struct library_counters {
	__u64 tx_packets;
	__u64 tx_bytes;
	__u64 placed_by_library;
	__u64 retransmits;
	__u64 ack_timeouts;
	__u64 tail_probes;
	__u64 tx_bundled;
	__u64 bundle_fallbacks;
	__u64 naks_received;
	__u64 rnr_naks_received;
	__u64 stale_responses;
	__u64 cnp_sent;
	__u64 qp_errors;
	__u64 path_migrations;
	__u64 wakeups;
};
