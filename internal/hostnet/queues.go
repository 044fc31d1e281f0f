package hostnet

import (
	"errors"
	"fmt"

	"github.com/safchain/ethtool"
	"golang.org/x/sys/unix"
)

// TransmitQueues returns how many transmit queues the interface is using. The
// calling thread must be in the interface's namespace.
func (n *Network) TransmitQueues() (int, error) {
	link, err := n.netlink.LinkByIndex(n.index)
	if err != nil {
		return 0, fmt.Errorf("count the interface's queues: %w", err)
	}
	tool, err := ethtool.NewEthtool()
	if err != nil {
		return 0, fmt.Errorf("count the interface's queues: %w", err)
	}
	defer tool.Close()
	// Netlink tells only how many were allocated, which is right if they cannot change.
	channels, err := tool.GetChannels(link.Attrs().Name)
	if errors.Is(err, unix.EOPNOTSUPP) {
		return link.Attrs().NumTxQueues, nil
	}
	if err != nil {
		return 0, fmt.Errorf("count the interface's queues: %w", err)
	}
	return int(channels.CombinedCount + channels.TxCount), nil
}
