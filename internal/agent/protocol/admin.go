package protocol

import (
	"net/netip"

	"github.com/xroce/xroce/internal/agent/ipc"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

// The messages of an AdminSession. After a Detach that succeeds, the agent
// closes the connection when it has let go of the interface.
const (
	GetStatus   ipc.Method[ipc.None, Status]            = "status"
	GetCounters ipc.Method[ipc.None, map[string]uint64] = "counters"
	Detach      ipc.Method[DetachRequest, ipc.None]     = "detach"
	// HandOver stops an agent of another build than the one named, and leaves the
	// program and the contexts at work. The reply carries the listening socket.
	HandOver ipc.Method[Build, ipc.None] = "hand over"
)

// Build tells one xroce executable from another.
type Build string

// DetachRequest asks the agent to stop.
type DetachRequest struct {
	// Force detaches even though contexts are open.
	Force bool
}

// Status describes a device. It is what `xroce status --json` prints.
type Status struct {
	Interface string `json:"interface"`
	Index     int    `json:"index"`
	AgentPID  int    `json:"agent_pid"`
	// SupervisorPID is the process that restarts a background agent, and Log that agent's log.
	SupervisorPID int    `json:"supervisor_pid,omitempty"`
	Log           string `json:"log,omitempty"`
	// Group, if not empty, names who may open the device besides root.
	Group string `json:"group,omitempty"`
	// Mode is a value of --mode other than "auto".
	Mode       string `json:"mode"`
	ModeReason string `json:"mode_reason"`
	// Program is the ID of the BPF program on the interface, if there is one.
	Program uint32 `json:"program,omitempty"`
	// OnDemand is set if a program has started the agent, which then ends with the last.
	OnDemand bool `json:"on_demand,omitempty"`
	// PortError says why a device in socket mode reaches only its own addresses.
	PortError string `json:"port_error,omitempty"`
	// XDPReplies is false while applications send the answers that XDP cannot.
	XDPReplies bool            `json:"xdp_replies"`
	Up         bool            `json:"up"`
	MAC        string          `json:"mac"`
	LinkMTU    int             `json:"link_mtu"`
	PathMTU    wire.MTU        `json:"path_mtu"`
	Addresses  []AddressStatus `json:"addresses"`
	PKeys      []wire.PKey     `json:"pkeys"`
	Congestion string          `json:"congestion"`
	Paths      int             `json:"paths"`
	// Contexts leaves out the agent's own.
	Contexts []ContextStatus `json:"contexts"`
}

// AddressStatus is an entry of the GID table.
type AddressStatus struct {
	GID     int        `json:"gid"`
	Address netip.Addr `json:"address"`
	VLAN    wire.VLAN  `json:"vlan,omitempty"`
}

// ContextStatus describes one application's context.
type ContextStatus struct {
	Slot maps.Slot `json:"slot"`
	PID  int       `json:"pid"`
	UID  uint32    `json:"uid"`
	// Command is chosen by the process: escape it before showing it.
	Command  string   `json:"command"`
	Transmit Transmit `json:"transmit"`
	// Queue is the queue of an AF_XDP socket.
	Queue        *int `json:"queue,omitempty"`
	DeviceMemory int  `json:"device_memory"`
	// Memory is all that the kernel holds for the context, DeviceMemory included.
	Memory int `json:"memory"`
}
