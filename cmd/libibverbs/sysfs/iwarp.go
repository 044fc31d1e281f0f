package sysfs

import (
	"net"
	"net/netip"
	"os"

	"github.com/xroce/xroce/internal/agent/ondemand"
	"github.com/xroce/xroce/internal/iwarp/host"
)

// IWARPVariable makes a program's devices iWARP's. It holds WithCRC or WithoutCRC.
const (
	IWARPVariable = "XROCE_IWARP"
	WithCRC       = "crc"
	WithoutCRC    = "no-crc"
	// IWARPPortCapabilities are a connection manager.
	IWARPPortCapabilities = 1 << 16
)

// IWARP reports whether the program's devices are iWARP's.
func IWARP() bool { return os.Getenv(IWARPVariable) != "" }

// Interfaces returns those that are the program's devices, and whether they are attached.
func Interfaces() (names []string, attached bool, err error) {
	if IWARP() {
		names, err = host.Devices()
		return names, false, err
	}
	return ondemand.Devices()
}

// IWARPGID returns an iWARP device's only GID: its MAC address, and then zeros.
func IWARPGID(mac net.HardwareAddr) netip.Addr {
	var gid [16]byte
	copy(gid[:], mac)
	return netip.AddrFrom16(gid)
}

func iwarpPortAttributes(name string) (attributes, error) {
	iface, err := host.FindInterface(name)
	if err != nil {
		return nil, err
	}
	port, err := host.Port(iface.Index)
	a := linkAttributes(name, port.MAC, port.Up)
	a.setGID(0, IWARPGID(port.MAC), "IB/RoCE v1", name)
	return a, err
}

func iwarpCounters(name string) (map[string]uint64, error) {
	iface, err := host.FindInterface(name)
	if err != nil {
		return nil, err
	}
	contexts, err := host.Contexts(iface.Index)
	return host.Total(contexts), err
}
