package maps

import "github.com/xroce/xroce/bpf"

// Bits of QP.Accepts.
const (
	AcceptsRequests  = uint32(bpf.XDPAcceptsACCEPTS_REQUESTS)
	AcceptsResponses = uint32(bpf.XDPAcceptsACCEPTS_RESPONSES)
)

// Bits of QP.Extensions.
const (
	ExtensionSelective = uint32(bpf.XDPExtensionEXTENSION_SELECTIVE)
	ExtensionBundles   = uint32(bpf.XDPExtensionEXTENSION_BUNDLES)
)

// Bits of QP.Routing.
const (
	RoutingCurrent   = uint32(bpf.XDPRoutingROUTING_CURRENT)
	RoutingFormer    = uint32(bpf.XDPRoutingROUTING_FORMER)
	RoutingAlternate = uint32(bpf.XDPRoutingROUTING_ALTERNATE)
)

// Bits of QP.Notices and Record.Notices.
const (
	NoticeFirstRequest = uint8(bpf.XDPNoticeNOTICE_FIRST_REQUEST)
	NoticePeerRearmed  = uint8(bpf.XDPNoticeNOTICE_PEER_REARMED)
	NoticePeerMigrated = uint8(bpf.XDPNoticeNOTICE_PEER_MIGRATED)
)

// Bits of Key.Access and QP.Access.
const (
	AccessLocalWrite      = uint32(bpf.XDPAccessACCESS_LOCAL_WRITE)
	AccessRemoteWrite     = uint32(bpf.XDPAccessACCESS_REMOTE_WRITE)
	AccessRemoteRead      = uint32(bpf.XDPAccessACCESS_REMOTE_READ)
	AccessRemoteAtomic    = uint32(bpf.XDPAccessACCESS_REMOTE_ATOMIC)
	AccessOnDemand        = uint32(bpf.XDPAccessACCESS_ON_DEMAND)
	AccessFlushGlobal     = uint32(bpf.XDPAccessACCESS_FLUSH_GLOBAL)
	AccessFlushPersistent = uint32(bpf.XDPAccessACCESS_FLUSH_PERSISTENT)
	AccessLive            = uint32(bpf.XDPAccessACCESS_LIVE)
	AccessDeviceMemory    = uint32(bpf.XDPAccessACCESS_DEVICE_MEMORY)
	AccessOneQP           = uint32(bpf.XDPAccessACCESS_ONE_QP)
)

// Values of Receive.Kind.
const (
	ReceiveSingle    = uint32(bpf.XDPReceiveKindRECEIVE_SINGLE)
	ReceiveScattered = uint32(bpf.XDPReceiveKindRECEIVE_SCATTERED)
	ReceiveInvalid   = uint32(bpf.XDPReceiveKindRECEIVE_INVALID)
)

// Bits of Inbox.Wake.
const (
	WakeOnWork = uint32(bpf.XDPWakeWAKE_ON_WORK)
	WakeOnAny  = uint32(bpf.XDPWakeWAKE_ON_ANY)
)

// Values of Record.Action.
const (
	ActionNone     = uint8(bpf.XDPActionACTION_NONE)
	ActionWrite    = uint8(bpf.XDPActionACTION_WRITE)
	ActionReceive  = uint8(bpf.XDPActionACTION_RECEIVE)
	ActionAtomic   = uint8(bpf.XDPActionACTION_ATOMIC)
	ActionSync     = uint8(bpf.XDPActionACTION_SYNC)
	ActionResponse = uint8(bpf.XDPActionACTION_RESPONSE)
)

// Values of Record.Reply.
const (
	ReplyNone      = uint8(bpf.XDPReplyREPLY_NONE)
	ReplyAck       = uint8(bpf.XDPReplyREPLY_ACK)
	ReplySelective = uint8(bpf.XDPReplyREPLY_SELECTIVE)
	ReplyAtomic    = uint8(bpf.XDPReplyREPLY_ATOMIC)
	ReplyRead      = uint8(bpf.XDPReplyREPLY_READ)
)

// Bits of Record.Flags.
const (
	FlagQueued        = uint8(bpf.XDPFlagFLAG_QUEUED)
	FlagTakesReadSlot = uint8(bpf.XDPFlagFLAG_TAKES_READ_SLOT)
	FlagDuplicate     = uint8(bpf.XDPFlagFLAG_DUPLICATE)
	FlagCompletes     = uint8(bpf.XDPFlagFLAG_COMPLETES)
	FlagSolicited     = uint8(bpf.XDPFlagFLAG_SOLICITED)
	FlagInTrain       = uint8(bpf.XDPFlagFLAG_IN_TRAIN)
	FlagDeferred      = uint8(bpf.XDPFlagFLAG_DEFERRED)
	FlagCongested     = uint8(bpf.XDPFlagFLAG_CONGESTED)
)

// Values of Record.Fault.
const (
	FaultNone          = uint8(bpf.XDPFaultFAULT_NONE)
	FaultOpcode        = uint8(bpf.XDPFaultFAULT_OPCODE)
	FaultDisabled      = uint8(bpf.XDPFaultFAULT_DISABLED)
	FaultLength        = uint8(bpf.XDPFaultFAULT_LENGTH)
	FaultMisaligned    = uint8(bpf.XDPFaultFAULT_MISALIGNED)
	FaultTooManyReads  = uint8(bpf.XDPFaultFAULT_TOO_MANY_READS)
	FaultSendTooLong   = uint8(bpf.XDPFaultFAULT_SEND_TOO_LONG)
	FaultUnknownKey    = uint8(bpf.XDPFaultFAULT_UNKNOWN_KEY)
	FaultRights        = uint8(bpf.XDPFaultFAULT_RIGHTS)
	FaultRange         = uint8(bpf.XDPFaultFAULT_RANGE)
	FaultBadReceive    = uint8(bpf.XDPFaultFAULT_BAD_RECEIVE)
	FaultBadInvalidate = uint8(bpf.XDPFaultFAULT_BAD_INVALIDATE)
	FaultBadSRQ        = uint8(bpf.XDPFaultFAULT_BAD_SRQ)
)
