// Code generated from bpf/core; DO NOT EDIT.

package abi

// From enum wire.
const (
	MAC_LEN                   = 6
	ETH_LEN                   = 14
	VLAN_LEN                  = 4
	ETHERTYPE_IPV4            = 2048
	ETHERTYPE_IPV6            = 34525
	ETHERTYPE_VLAN            = 33024
	VLAN_ID                   = 4095
	IPV4_LEN                  = 20
	MAX_IPV4_LEN              = 60
	IPV4_MORE_FRAGMENTS       = 8192
	IPV4_FRAGMENT_OFFSET      = 8191
	IPV6_LEN                  = 40
	ECN_CE                    = 3
	PROTOCOL_UDP              = 17
	UDP_LEN                   = 8
	ROCE_PORT                 = 4791
	GRH_LEN                   = 40
	BTH_LEN                   = 12
	AETH_LEN                  = 4
	ATOMIC_ACK_ETH_LEN        = 8
	ICRC_LEN                  = 4
	MAX_PAYLOAD               = 4096
	MAX_MESSAGE               = 2147483648
	BTH_SOLICITED             = 128
	BTH_MIGREQ                = 64
	BTH_VERSION               = 15
	BTH_ACKREQ                = 128
	PKEY_FULL_MEMBER          = 32768
	MULTICAST_QPN             = 16777215
	PSN_MASK                  = 16777215
	PSN_HALF                  = 8388608
	SERVICE_RC                = 0
	SERVICE_UC                = 1
	SERVICE_UD                = 3
	SERVICE_XRC               = 5
	OPCODE_READ_RESPONSE_ONLY = 16
	OPCODE_ACKNOWLEDGE        = 17
	OPCODE_ATOMIC_ACKNOWLEDGE = 18
	SYNDROME_ACK              = 31
	SYNDROME_RNR              = 32
	SYNDROME_SEQUENCE         = 96
	SYNDROME_INVALID_REQUEST  = 97
	SYNDROME_ACCESS           = 98
	SYNDROME_OPERATION        = 99
	SYNDROME_INVALID_XRC      = 100
	FLUSH_GLOBAL              = 1
	FLUSH_PERSISTENT          = 2
	FLUSH_SELECTIVITY         = 48
	FLUSH_WHOLE_REGION        = 16
	OPCODE_SELECTIVE_ACK      = 192
	OPCODE_RESPONSE_BUNDLE    = 194
	SELECTIVE_VERSION         = 1
	BUNDLE_VERSION            = 1
)

// From enum limit.
const (
	LAYOUT_VERSION     = 3
	QP_INDEX_BITS      = 14
	MAX_QPS            = 16384
	MAX_CONTEXTS       = 1023
	AGENT_SLOT         = 0
	MAX_SRQS           = 4096
	MAX_KEYS           = 65536
	MAX_READS          = 16
	MAX_CPUS           = 1024
	MAX_EARLY          = 512
	MAX_BUNDLE_PACKETS = 128
	MAX_LANES          = 64
	REQUESTER_WINDOW   = 128
	MAX_DATAGRAM       = 9216
	MAX_REPLY          = 512
	REPLY_GROWTH       = 216
	PAGE_BYTES         = 2097152
	MAX_SEGMENTS       = 64
	INBOX_BYTES        = 4194304
	ENTRY_ALIGN        = 64
	MAX_ENTRY          = 4288
	SMALLEST_RING      = 65536
	DOORBELL_BYTES     = 65536
	TICKET_LEN         = 16
	MAX_ADDRESSES      = 1024
	MAX_GROUPS         = 1024
	MAX_GROUP_MEMBERS  = 64
)
