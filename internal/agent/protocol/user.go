package protocol

import (
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// UserAddress returns where this user's agent listens, if it was attached in socket mode.
func UserAddress(index int) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: fmt.Sprint(Address(index).Name, "/", OuterUID())}
}

// OnDemandAddress returns where it listens if one of the user's programs started it.
func OnDemandAddress(index int) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: UserAddress(index).Name + "/on-demand"}
}

// A uidRange is a line of a user namespace's map.
type uidRange struct{ inner, outer, count uint32 }

func uidMap() (ranges []uidRange) {
	text, err := os.ReadFile("/proc/self/uid_map")
	if err != nil { // This kernel has no user namespaces.
		return []uidRange{{count: math.MaxUint32}}
	}
	for line := range strings.Lines(string(text)) {
		var r uidRange
		if _, err := fmt.Sscan(line, &r.inner, &r.outer, &r.count); err == nil {
			ranges = append(ranges, r)
		}
	}
	return ranges
}

// OuterUID returns who this user is outside its user namespace. Any number of users
// may be root inside their own, on one network.
func OuterUID() uint32 {
	uid := uint32(os.Geteuid())
	for _, r := range uidMap() {
		if uid-r.inner < r.count {
			return r.outer + uid - r.inner
		}
	}
	return uid
}

// Unmapped is the UID in the Credentials of a user who has none in this user namespace.
const Unmapped = math.MaxUint32 - 1

// UserOf returns Unmapped for a UID from the kernel that may stand for any such user.
func UserOf(uid uint32) uint32 {
	if uid != overflowUID() {
		return uid
	}
	if ranges := uidMap(); len(ranges) == 1 && ranges[0].count == math.MaxUint32 {
		return uid
	}
	return Unmapped
}

func overflowUID() uint32 {
	const usual = 65534
	text, _ := os.ReadFile("/proc/sys/kernel/overflowuid") // A container may hide it.
	if uid, err := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 32); err == nil {
		return uint32(uid)
	}
	return usual
}

// peerUser is UserOf for a socket's peer. The UID that stands for unmapped users is
// usually nobody's, who then knows its own processes only by the right to signal them.
func peerUser(socket *net.UnixConn, peer Credentials) uint32 {
	user := UserOf(peer.UID)
	if user != Unmapped || int(peer.UID) != os.Geteuid() || peer.PID == 0 {
		return user
	}
	process, err := PeerProcess(socket, peer.PID)
	if process != nil {
		defer process.Close()
		err = unix.PidfdSendSignal(int(process.Fd()), 0, nil, 0)
	} else if err == nil {
		err = unix.Kill(peer.PID, 0)
	}
	if err != nil {
		return Unmapped
	}
	return peer.UID
}
