package protocol

import (
	"errors"
	"net"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Credentials say who was at the other end of a socket when it was connected.
type Credentials struct {
	// PID is 0 for a process outside this PID namespace.
	PID int
	UID uint32
	// Groups has the primary group and then the supplementary ones.
	Groups []uint32
}

// Privileged reports whether the peer is root or the same user as this process.
func (c Credentials) Privileged() bool {
	return c.UID == 0 || int(c.UID) == os.Geteuid()
}

// PeerCredentials asks the kernel who is at the other end of socket.
func PeerCredentials(socket *net.UnixConn) (Credentials, error) {
	var peer Credentials
	err := withDescriptor(socket, func(fd int) error {
		cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err != nil {
			return os.NewSyscallError("SO_PEERCRED", err)
		}
		groups, err := peerGroups(fd)
		peer = Credentials{PID: int(cred.Pid), UID: cred.Uid, Groups: append([]uint32{cred.Gid}, groups...)}
		return err
	})
	if err == nil {
		peer.UID = peerUser(socket, peer)
	}
	return peer, err
}

func peerGroups(fd int) ([]uint32, error) {
	for groups := make([]uint32, 32); ; {
		size := uint32(4 * len(groups))
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
		switch errno {
		case 0:
			return groups[:size/4], nil
		case unix.ERANGE: // size now says how much it takes
			groups = make([]uint32, size/4)
		default:
			return nil, os.NewSyscallError("SO_PEERGROUPS", errno)
		}
	}
}

// PeerProcess returns a pidfd for the process that connected socket and had the PID pid.
// It returns none, and no error, if the kernel will not give one.
func PeerProcess(socket *net.UnixConn, pid int) (*os.File, error) {
	var process *os.File
	err := withDescriptor(socket, func(fd int) error {
		pidfd, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_PEERPIDFD)
		if errors.Is(err, unix.ENOPROTOOPT) { // before Linux 6.5
			process, err = openPeer(fd, pid)
			return err
		}
		if err != nil {
			return os.NewSyscallError("SO_PEERPIDFD", err)
		}
		if err := unix.SetNonblock(pidfd, true); err != nil { // so that the runtime polls it
			return errors.Join(err, unix.Close(pidfd))
		}
		process = os.NewFile(uintptr(pidfd), "pidfd")
		return nil
	})
	return process, err
}

// openPeer opens a process by number, and then makes sure that the peer is still
// connected, since the number may otherwise be a later process's.
func openPeer(socket, pid int) (*os.File, error) {
	if pid == 0 {
		return nil, nil
	}
	pidfd, err := unix.PidfdOpen(pid, unix.PIDFD_NONBLOCK)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) { // from seccomp
		return nil, nil
	}
	if err != nil {
		return nil, os.NewSyscallError("pidfd_open", err)
	}
	process := os.NewFile(uintptr(pidfd), "pidfd")
	if hungUp, _ := unix.Poll([]unix.PollFd{{Fd: int32(socket), Events: unix.POLLRDHUP}}, 0); hungUp > 0 {
		return nil, errors.Join(unix.ESRCH, process.Close())
	}
	return process, nil
}

func withDescriptor(socket *net.UnixConn, f func(fd int) error) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var result error
	if err := raw.Control(func(fd uintptr) { result = f(int(fd)) }); err != nil {
		return err
	}
	return result
}
