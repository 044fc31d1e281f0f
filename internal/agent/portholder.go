package agent

import (
	"fmt"
	"os"
	"os/user"
	"slices"
	"strings"

	"github.com/prometheus/procfs"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
)

const unknownHolder = "another user's program, or Soft-RoCE,"

// portHolder names who has RoCE's port on an interface of the calling thread's network
// namespace, as closely as this user may know.
func portHolder(index int) string {
	socket := portSocket(index)
	if socket == nil {
		return unknownHolder
	}
	if pid := processWith(socket.INode); pid != 0 {
		return fmt.Sprintf("%q (pid %d) of %s", commandOf(pid), pid, userName(socket.UID))
	}
	// The kernel's own sockets are root's, and in no process.
	if owner := protocol.UserOf(socket.UID); (owner == 0 || owner == protocol.Unmapped) && socket.ID.Interface == 0 && softRoCELoaded() {
		return "Soft-RoCE (the module rdma_rxe)"
	}
	return "a program of " + userName(socket.UID)
}

func portSocket(index int) *netlink.Socket {
	for _, family := range []uint8{unix.AF_INET, unix.AF_INET6} {
		sockets, _ := netlink.SocketDiagUDP(family) // The kernel may lack udp_diag.
		for _, s := range sockets {
			if s.ID.SourcePort == wire.UDPPort && (s.ID.Interface == 0 || int(s.ID.Interface) == index) {
				return s
			}
		}
	}
	return nil
}

// processWith returns 0 unless this user may see a process that has the socket.
func processWith(inode uint32) int {
	all, _ := procfs.AllProcs()
	for _, p := range all {
		if targets, _ := p.FileDescriptorTargets(); slices.Contains(targets, fmt.Sprintf("socket:[%d]", inode)) {
			return p.PID
		}
	}
	return 0
}

func userName(uid uint32) string {
	if protocol.UserOf(uid) == protocol.Unmapped {
		return "a user outside this user namespace"
	}
	if known, err := user.LookupId(fmt.Sprint(uid)); err == nil {
		return fmt.Sprintf("user %s (%d)", known.Username, uid)
	}
	return fmt.Sprint("user ", uid)
}

func softRoCELoaded() bool {
	modules, _ := os.ReadFile("/proc/modules")
	_, err := os.Stat("/sys/module/rdma_rxe") // also if it is built in
	return err == nil || strings.Contains(string(modules), "rdma_rxe ")
}
