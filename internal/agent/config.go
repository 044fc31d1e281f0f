package agent

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"os/user"
	"slices"
	"strconv"

	"go.uber.org/zap"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/verbs/congestion"
)

const (
	// DefaultUserContexts is the default of Config.UserContexts.
	DefaultUserContexts = 512
	// MaxPKeys is the size of the P_Key table.
	MaxPKeys = 64
)

// Config describes a device. Only Interface is required.
type Config struct {
	Interface string
	Mode      loader.Mode
	// OnDemand, with loader.Socket, makes the agent stop once no program needs it.
	OnDemand bool
	// Group, a name or a number, may open the device besides root.
	Group string
	// PKeys is the P_Key table. It defaults to wire.DefaultPKey alone.
	PKeys []wire.PKey
	// Congestion names the algorithm that programs get unless they choose one.
	Congestion string
	// Paths is how many source ports a QP sprays over, unless its program says. 0 means one.
	Paths int
	// ZeroCopyQueues are queues on which nothing is received, set aside for zero-copy.
	ZeroCopyQueues []int
	// UserContexts is how many contexts one user may hold.
	UserContexts int
	// UserMemory is how many bytes the kernel may hold for one user's contexts. It
	// defaults to half of the machine's memory.
	UserMemory  int
	Supervision Supervision
	Log         *zap.Logger
}

func (c Config) withDefaults() (Config, error) {
	var system unix.Sysinfo_t
	if err := unix.Sysinfo(&system); err != nil {
		return c, fmt.Errorf("read the size of memory: %w", err)
	}
	c.UserMemory = cmp.Or(c.UserMemory, int(system.Totalram)*int(system.Unit)/2)
	c.UserContexts = cmp.Or(c.UserContexts, DefaultUserContexts)
	if c.Log == nil {
		c.Log = zap.NewNop()
	}
	if len(c.PKeys) == 0 {
		c.PKeys = []wire.PKey{wire.DefaultPKey}
	}
	if _, err := congestion.Named(c.Congestion); err != nil {
		return c, err
	}
	if c.Paths < 0 || c.Paths > wire.MaxLanes {
		return c, fmt.Errorf("%d paths are out of range: use 1 to %d", c.Paths, wire.MaxLanes)
	}
	return c, checkPKeys(c.PKeys)
}

func checkPKeys(pkeys []wire.PKey) error {
	if len(pkeys) > MaxPKeys {
		return fmt.Errorf("the P_Key table holds %d entries, and %d were given", MaxPKeys, len(pkeys))
	}
	for i, pkey := range pkeys {
		if pkey&0x7fff == 0 {
			return fmt.Errorf("P_Key %#04x is invalid; its low 15 bits must not all be zero", uint16(pkey))
		}
		if slices.Contains(pkeys[:i], pkey) {
			return fmt.Errorf("P_Key %#04x is given twice; give each once", uint16(pkey))
		}
	}
	return nil
}

// lookUpGroup returns the IDs, one or none, that a Config.Group stands for.
func lookUpGroup(name string) ([]uint32, error) {
	if name == "" {
		return nil, nil
	}
	number := name
	group, lookupErr := user.LookupGroup(name)
	if lookupErr == nil {
		number = group.Gid
	}
	gid, err := strconv.ParseUint(number, 10, 32)
	if err == nil {
		return []uint32{uint32(gid)}, nil
	}
	if _, unknown := errors.AsType[user.UnknownGroupError](lookupErr); unknown {
		return nil, fmt.Errorf("there is no group named %q; create it with `groupadd`, or give its number", name)
	}
	return nil, fmt.Errorf("look up group %q: %w", name, cmp.Or(lookupErr, err))
}

func isEthernet(iface *net.Interface) bool { return len(iface.HardwareAddr) == len(wire.MAC{}) }

// usesSockets reports whether the device is to have no hook.
func (c Config) usesSockets(iface *net.Interface) bool {
	return c.Mode == loader.Socket || c.Mode == loader.Auto && !isEthernet(iface)
}

func (c Config) checkInterface(iface *net.Interface) error {
	switch sockets := c.usesSockets(iface); {
	case !sockets && !isEthernet(iface):
		return fmt.Errorf("%s is not an Ethernet interface, which %s mode needs; leave out --mode", iface.Name, c.Mode)
	case sockets && c.Group != "":
		return fmt.Errorf("on %s in socket mode, each user has an agent of their own and needs no permission; leave out --group", iface.Name)
	case sockets && len(c.ZeroCopyQueues) > 0:
		return fmt.Errorf("%s has no zero-copy AF_XDP in socket mode; leave out --zero-copy-queue", iface.Name)
	}
	if wire.MTUForLink(iface.MTU) == 0 {
		return fmt.Errorf("the MTU of %s is %d, and RoCE needs at least %d; raise it with `ip link set %[1]s mtu 1500`",
			iface.Name, iface.MTU, int(wire.MinMTU)+wire.MaxOverhead)
	}
	return nil
}
