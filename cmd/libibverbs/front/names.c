/* Words and numbers for the ABI's enumerations. */
#include "front.h"

#define COUNT(array) (sizeof(array) / sizeof(*(array)))
#define LOOK_UP(names, value)                                                                      \
	((size_t)(value) < COUNT(names) && names[value] ? names[value] : "unknown")

const char *ibv_wc_status_str(enum ibv_wc_status status)
{
	static const char *const names[] = {
		[IBV_WC_SUCCESS] = "success",
		[IBV_WC_LOC_LEN_ERR] = "local length error",
		[IBV_WC_LOC_QP_OP_ERR] = "local QP operation error",
		[IBV_WC_LOC_PROT_ERR] = "local protection error",
		[IBV_WC_WR_FLUSH_ERR] = "work request flushed",
		[IBV_WC_MW_BIND_ERR] = "memory window bind error",
		[IBV_WC_BAD_RESP_ERR] = "bad response error",
		[IBV_WC_LOC_ACCESS_ERR] = "local access error",
		[IBV_WC_REM_INV_REQ_ERR] = "remote invalid request error",
		[IBV_WC_REM_ACCESS_ERR] = "remote access error",
		[IBV_WC_REM_OP_ERR] = "remote operation error",
		[IBV_WC_RETRY_EXC_ERR] = "transport retry counter exceeded",
		[IBV_WC_RNR_RETRY_EXC_ERR] = "RNR retry counter exceeded",
		[IBV_WC_REM_INV_RD_REQ_ERR] = "remote invalid XRC request",
		[IBV_WC_REM_ABORT_ERR] = "remote abort",
		[IBV_WC_FATAL_ERR] = "fatal error",
		[IBV_WC_RESP_TIMEOUT_ERR] = "response timeout",
		[IBV_WC_GENERAL_ERR] = "general error",
	};

	return LOOK_UP(names, status);
}

const char *ibv_wr_opcode_str(enum ibv_wr_opcode opcode)
{
	static const char *const names[] = {
		[IBV_WR_RDMA_WRITE] = "RDMA WRITE",
		[IBV_WR_RDMA_WRITE_WITH_IMM] = "RDMA WRITE with immediate",
		[IBV_WR_SEND] = "SEND",
		[IBV_WR_SEND_WITH_IMM] = "SEND with immediate",
		[IBV_WR_RDMA_READ] = "RDMA READ",
		[IBV_WR_ATOMIC_CMP_AND_SWP] = "compare and swap",
		[IBV_WR_ATOMIC_FETCH_AND_ADD] = "fetch and add",
		[IBV_WR_LOCAL_INV] = "local invalidate",
		[IBV_WR_BIND_MW] = "bind",
		[IBV_WR_SEND_WITH_INV] = "SEND with invalidate",
		[WR_FLUSH] = "FLUSH",
		[IBV_WR_ATOMIC_WRITE] = "ATOMIC WRITE",
	};

	return LOOK_UP(names, opcode);
}

const char *ibv_event_type_str(enum ibv_event_type event)
{
	static const char *const names[] = {
		[IBV_EVENT_CQ_ERR] = "CQ error",
		[IBV_EVENT_QP_FATAL] = "QP failed",
		[IBV_EVENT_QP_REQ_ERR] = "QP got an invalid request",
		[IBV_EVENT_QP_ACCESS_ERR] = "QP access violation",
		[IBV_EVENT_COMM_EST] = "communication established",
		[IBV_EVENT_SQ_DRAINED] = "send queue drained",
		[IBV_EVENT_PATH_MIG] = "path migrated",
		[IBV_EVENT_PATH_MIG_ERR] = "path migration failed",
		[IBV_EVENT_DEVICE_FATAL] = "device removed",
		[IBV_EVENT_PORT_ACTIVE] = "port active",
		[IBV_EVENT_PORT_ERR] = "port down",
		[IBV_EVENT_PKEY_CHANGE] = "P_Key table changed",
		[IBV_EVENT_SRQ_ERR] = "SRQ failed",
		[IBV_EVENT_SRQ_LIMIT_REACHED] = "SRQ limit reached",
		[IBV_EVENT_QP_LAST_WQE_REACHED] = "last WQE reached",
		[IBV_EVENT_GID_CHANGE] = "GID table changed",
	};

	return LOOK_UP(names, event);
}

const char *ibv_node_type_str(enum ibv_node_type type)
{
	static const char *const names[] = {
		[IBV_NODE_CA] = "InfiniBand channel adapter",
		[IBV_NODE_SWITCH] = "InfiniBand switch",
		[IBV_NODE_ROUTER] = "InfiniBand router",
		[IBV_NODE_RNIC] = "iWARP NIC",
	};

	return LOOK_UP(names, type);
}

const char *ibv_port_state_str(enum ibv_port_state state)
{
	static const char *const names[] = {
		[IBV_PORT_DOWN] = "down",
		[IBV_PORT_INIT] = "init",
		[IBV_PORT_ARMED] = "armed",
		[IBV_PORT_ACTIVE] = "active",
	};

	return LOOK_UP(names, state);
}

#define CM_EVENT(name) [RDMA_CM_EVENT_##name] = "RDMA_CM_EVENT_" #name

#define LATER_EVENT(name) [CM_EVENT_##name] = "RDMA_CM_EVENT_" #name

const char *rdma_event_str(enum rdma_cm_event_type event)
{
	static const char *const names[] = {
		CM_EVENT(ADDR_RESOLVED),
		CM_EVENT(ADDR_ERROR),
		CM_EVENT(ROUTE_RESOLVED),
		CM_EVENT(ROUTE_ERROR),
		CM_EVENT(CONNECT_REQUEST),
		CM_EVENT(CONNECT_RESPONSE),
		CM_EVENT(CONNECT_ERROR),
		CM_EVENT(UNREACHABLE),
		CM_EVENT(REJECTED),
		CM_EVENT(ESTABLISHED),
		CM_EVENT(DISCONNECTED),
		CM_EVENT(DEVICE_REMOVAL),
		CM_EVENT(MULTICAST_JOIN),
		CM_EVENT(MULTICAST_ERROR),
		CM_EVENT(ADDR_CHANGE),
		CM_EVENT(TIMEWAIT_EXIT),
		LATER_EVENT(ADDRINFO_RESOLVED),
		LATER_EVENT(ADDRINFO_ERROR),
		LATER_EVENT(USER),
	};

	return LOOK_UP(names, event);
}

/* Each rate's signalling speed, and the multiple of 2.5 Gbit/s that it counts as, if any. */
static const struct {
	int mbps, multiple;
} rates[] = {
	[IBV_RATE_2_5_GBPS] = {2500, 1},       [IBV_RATE_5_GBPS] = {5000, 2},
	[IBV_RATE_10_GBPS] = {10000, 4},       [IBV_RATE_20_GBPS] = {20000, 8},
	[IBV_RATE_30_GBPS] = {30000, 12},      [IBV_RATE_40_GBPS] = {40000, 16},
	[IBV_RATE_60_GBPS] = {60000, 24},      [IBV_RATE_80_GBPS] = {80000, 32},
	[IBV_RATE_120_GBPS] = {120000, 48},    [IBV_RATE_14_GBPS] = {14062, 0},
	[IBV_RATE_56_GBPS] = {56250, 0},       [IBV_RATE_112_GBPS] = {112500, 0},
	[IBV_RATE_168_GBPS] = {168750, 0},     [IBV_RATE_25_GBPS] = {25781, 0},
	[IBV_RATE_100_GBPS] = {103125, 0},     [IBV_RATE_200_GBPS] = {206250, 0},
	[IBV_RATE_300_GBPS] = {309375, 0},     [IBV_RATE_28_GBPS] = {28125, 11},
	[IBV_RATE_50_GBPS] = {53125, 20},      [IBV_RATE_400_GBPS] = {425000, 160},
	[IBV_RATE_600_GBPS] = {637500, 240},   [IBV_RATE_800_GBPS] = {850000, 320},
	[IBV_RATE_1200_GBPS] = {1275000, 480},
};

int ibv_rate_to_mbps(enum ibv_rate rate)
{
	return (size_t)rate < COUNT(rates) && rates[rate].mbps ? rates[rate].mbps : -1;
}

int ibv_rate_to_mult(enum ibv_rate rate)
{
	return (size_t)rate < COUNT(rates) && rates[rate].multiple ? rates[rate].multiple : -1;
}

static enum ibv_rate find_rate(int (*measure)(enum ibv_rate), int value)
{
	for (size_t rate = 0; rate < COUNT(rates); rate++)
		if (measure(rate) == value)
			return rate;
	return IBV_RATE_MAX;
}

enum ibv_rate mbps_to_ibv_rate(int mbps)
{
	return find_rate(ibv_rate_to_mbps, mbps);
}

enum ibv_rate mult_to_ibv_rate(int multiple)
{
	return find_rate(ibv_rate_to_mult, multiple);
}
