package sysfs

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/ondemand"
)

// A live file's text is this, the interface and the attribute. The front library
// knows it by that and by its sticky bit, and gives the program Read's answer instead.
const liveMark = "xroce-live "

// GUID returns the modified EUI-64 of a MAC address, as RoCE devices do.
func GUID(address net.HardwareAddr) [8]byte {
	var mac [6]byte
	copy(mac[:], address)
	return [8]byte{mac[0] ^ 2, mac[1], mac[2], 0xff, 0xfe, mac[3], mac[4], mac[5]}
}

// attributes maps paths within a device's directory to their text. Linux cannot read
// those of an empty GID, which here have none.
type attributes map[string]string

// fixedAttributes are the same for every device. RoCE has no LIDs and no subnet manager.
func fixedAttributes() attributes {
	node, capabilities := "1: CA", PortCapabilities
	if IWARP() {
		node, capabilities = "4: RNIC", IWARPPortCapabilities
	}
	return attributes{
		"node_type":              node,
		"hca_type":               "xroce",
		"board_id":               "xroce",
		"hw_rev":                 "0x0",
		"fw_ver":                 FirmwareVersion,
		"ports/1/link_layer":     "Ethernet",
		"ports/1/rate":           "10 Gb/sec (1X QDR)",
		"ports/1/cap_mask":       fmt.Sprintf("%#08x", capabilities),
		"ports/1/lid":            "0x0",
		"ports/1/lid_mask_count": "0",
		"ports/1/sm_lid":         "0x0",
		"ports/1/sm_sl":          "0",
	}
}

func linkAttributes(iface string, mac net.HardwareAddr, up bool) attributes {
	guid := GUID(mac)
	a := attributes{
		"node_guid": grouped(guid[:]), "sys_image_guid": grouped(guid[:]), "node_desc": DeviceName(iface),
		"ports/1/state": "1: DOWN", "ports/1/phys_state": "3: Disabled",
	}
	if up {
		a["ports/1/state"], a["ports/1/phys_state"] = "4: ACTIVE", "5: LinkUp"
	}
	return a
}

func portAttributes(iface string) (attributes, error) {
	if IWARP() {
		return iwarpPortAttributes(iface)
	}
	status, err := ondemand.Status(iface)
	mac, _ := net.ParseMAC(status.MAC) // a link with none has a GUID all the same
	a := linkAttributes(iface, mac, status.Up)
	for i, pkey := range status.PKeys {
		a["ports/1/pkeys/"+strconv.Itoa(i)] = fmt.Sprintf("%#04x", uint16(pkey))
	}
	for i := range GIDs {
		a.setGID(i, netip.Addr{}, "", "")
	}
	for _, entry := range status.Addresses {
		if entry.GID < GIDs {
			a.setGID(entry.GID, entry.Address, "RoCE v2", iface)
		}
	}
	return a, err
}

func (a attributes) setGID(index int, addr netip.Addr, kind, iface string) {
	gid, name := addr.As16(), strconv.Itoa(index)
	a["ports/1/gids/"+name] = grouped(gid[:])
	a["ports/1/gid_attrs/types/"+name] = kind
	a["ports/1/gid_attrs/ndevs/"+name] = iface
}

// grouped prints bytes in pairs, as in fe80:0000.
func grouped(bytes []byte) string {
	var groups []string
	for ; len(bytes) > 0; bytes = bytes[2:] {
		groups = append(groups, fmt.Sprintf("%x", bytes[:2]))
	}
	return strings.Join(groups, ":")
}

func counterAttributes(iface string) (attributes, error) {
	const word = 4 // InfiniBand counts data in these
	ask := ondemand.Counters
	if IWARP() {
		ask = iwarpCounters
	}
	counters, err := ask(iface)
	a := attributes{
		"ports/1/counters/port_xmit_packets": fmt.Sprint(counters["tx_packets"]),
		"ports/1/counters/port_rcv_packets":  fmt.Sprint(counters["rx_packets"]),
		"ports/1/counters/port_xmit_data":    fmt.Sprint(counters["tx_bytes"] / word),
		"ports/1/counters/port_rcv_data":     fmt.Sprint(counters["rx_bytes"] / word),
	}
	for name, count := range counters {
		a["ports/1/hw_counters/"+name] = fmt.Sprint(count)
	}
	return a, err
}

// Read returns the present text of a live file, given what it holds. It fails with
// EINVAL if the attribute has no value now.
func Read(placeholder string) (string, error) {
	iface, path, _ := strings.Cut(strings.TrimSpace(strings.TrimPrefix(placeholder, liveMark)), " ")
	ask := portAttributes
	if strings.Contains(path, "counters/") {
		ask = counterAttributes
	}
	a, err := ask(iface)
	switch {
	case err != nil:
		return "", err
	case a[path] == "":
		return "", unix.EINVAL
	}
	return a[path] + "\n", nil
}
