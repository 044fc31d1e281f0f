package hostnet

import (
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/hostnet/rtlink"
)

// Queues describes an interface's queues.
type Queues struct {
	// Transmit is how many it sends on.
	Transmit int
	// RSS is the indirection table, or empty if the driver does not show one.
	RSS []uint32
	// Stacked says that the interface hands its frames to another, as a bond, a
	// VLAN or a tunnel does.
	Stacked bool
}

// endpointKinds are the kinds of link that are not stacked. A NIC is a "device".
var endpointKinds = []string{"device", "veth", "tuntap"}

// ReadQueues describes an interface of the calling thread's namespace.
func ReadQueues(index int) (Queues, error) {
	queues, err := readQueues(index)
	if err != nil {
		return queues, fmt.Errorf("read the interface's queues: %w", err)
	}
	return queues, nil
}

func readQueues(index int) (Queues, error) {
	link, err := rtlink.Read(nil, index)
	if err != nil {
		return Queues{}, err
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return Queues{}, err
	}
	defer unix.Close(fd)
	name := link.Attrs().Name

	// Netlink tells only how many were allocated, which is right if they cannot change.
	queues := Queues{Transmit: link.Attrs().NumTxQueues, Stacked: !slices.Contains(endpointKinds, link.Type())}
	const txCount, combinedCount = 6, 8 // the words of struct ethtool_channels
	channels := []uint32{unix.ETHTOOL_GCHANNELS, combinedCount: 0}
	if err := ethtool(fd, name, channels); err == nil {
		queues.Transmit = int(channels[txCount] + channels[combinedCount])
	} else if !errors.Is(err, unix.EOPNOTSUPP) {
		return Queues{}, err
	}

	// Struct ethtool_rxfh_indir is a command, a size, and the table. Size 0 asks for the size.
	if head := []uint32{unix.ETHTOOL_GRXFHINDIR, 0}; ethtool(fd, name, head) == nil {
		if table := slices.Concat(head, make([]uint32, head[1])); ethtool(fd, name, table) == nil {
			queues.RSS = table[2:][:table[1]]
		}
	}
	return queues, nil
}

// readSpeed asks through any socket of the interface's namespace.
func readSpeed(fd int, name string) uint32 {
	const low, high, last = 3, 7, 10 // the words of struct ethtool_cmd, which splits the speed
	settings := []uint32{unix.ETHTOOL_GSET, last: 0}
	err := ethtool(fd, name, settings)
	speed := settings[low]&0xffff | settings[high]<<16
	if err != nil || int32(speed) == unix.SPEED_UNKNOWN {
		return 0
	}
	return speed
}

// ethtool runs a command whose structure is all 32-bit words. The usual library
// for this lets the kernel overrun its fixed buffer for the RSS table.
func ethtool(fd int, name string, words []uint32) error {
	var request struct {
		name [unix.IFNAMSIZ]byte
		data *uint32
		_    [16]byte
	}
	copy(request.name[:], name)
	request.data = &words[0]
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.SIOCETHTOOL, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return errno
	}
	return nil
}
