// Package sysfs names devices as libibverbs programs see them, and builds the
// files under /sys and /dev that such programs look for. The front library sends
// them to that tree, so the host's own files are not touched.
package sysfs

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/iwarp/host"
)

const (
	// RootVariable names the tree to the front library.
	RootVariable = "XROCE_SYSFS"
	// VerboseVariable asks the library to print why each failed call failed.
	VerboseVariable = "XROCE_VERBOSE"
	// GIDs is the length of a device's GID table.
	GIDs = 64
	// FirmwareVersion is nominal.
	FirmwareVersion = "0.0.0"
	// PortCapabilities are a connection manager, path migration, and GIDs that are IP addresses.
	PortCapabilities = 1<<16 | 1<<5 | 1<<26
)

func prefix() string {
	if IWARP() {
		return host.Prefix
	}
	return "xroce_"
}

// DeviceName returns the name of an interface's device.
func DeviceName(iface string) string { return prefix() + iface }

// Interface undoes DeviceName.
func Interface(device string) string { return strings.TrimPrefix(device, prefix()) }

// DevicePath returns the directory that describes an interface's device.
func DevicePath(iface string) string { return "/sys/class/infiniband/" + DeviceName(iface) }

// VerbsPath returns the directory that describes its character device.
func VerbsPath(iface string) string { return "/sys/class/infiniband_verbs/" + DeviceName(iface) }

// entry is a file with some text, or a symbolic link.
type entry struct{ path, text, target string }

// describe makes all that can change live, so that a tree is never out of date.
func describe(iface string) []entry {
	device := DevicePath(iface)
	entries := []entry{
		{path: "/dev/infiniband/" + DeviceName(iface), target: os.DevNull},
		{path: VerbsPath(iface) + "/ibdev", text: DeviceName(iface)},
		hardwareLink(iface, "/sys/class/net/"+iface),
	}
	for path, text := range fixedAttributes() {
		entries = append(entries, entry{path: device + "/" + path, text: text})
	}
	for _, ask := range []func(string) (attributes, error){portAttributes, counterAttributes} {
		live, _ := ask(iface) // if this agent refuses the user, reading the file will say so
		for path := range live {
			entries = append(entries, entry{path: device + "/" + path, text: liveMark + iface + " " + path})
		}
	}
	slices.SortFunc(entries, func(a, b entry) int { return strings.Compare(a.path, b.path) })
	return entries
}

// hardwareLink leads to the interface's PCI device, by which NCCL and UCX place it in
// the machine. A virtual interface has none, and nor has one whose name in /sys is
// that of another namespace's.
func hardwareLink(iface, netdev string) entry {
	link := DevicePath(iface) + "/device"
	address, _ := os.ReadFile(netdev + "/address") // if it is missing, it does not match
	if own, err := net.InterfaceByName(iface); err == nil && own.HardwareAddr.String() == strings.TrimSpace(string(address)) {
		if hardware, err := filepath.EvalSymlinks(netdev + "/device"); err == nil {
			return entry{path: link, target: hardware}
		}
	}
	return entry{path: link + "/net/" + iface, target: netdev}
}

// Tree returns the root of a tree for some interfaces. It is built once for each
// user and kept in the temporary directory, so that nothing has to outlive the
// program to remove it.
func Tree(interfaces []string) (string, error) {
	var entries []entry
	for _, iface := range interfaces {
		entries = append(entries, describe(iface)...)
	}
	home, err := ownDirectory()
	if err != nil {
		return "", err
	}
	root := filepath.Join(home, fmt.Sprintf("%.8x", sha256.Sum256(fmt.Appendf(nil, "%q", entries))))
	for _, e := range entries {
		// Each is checked, because cleaners of temporary files remove single ones.
		if _, err := os.Lstat(root + e.path); err != nil {
			if err := e.create(root); err != nil {
				return "", err
			}
		}
	}
	return root, nil
}

func ownDirectory() (string, error) {
	dir, err := filepath.Abs(filepath.Join(os.TempDir(), fmt.Sprint("xroce-", protocol.OuterUID())))
	if err != nil {
		return "", err
	}
	if err := os.Mkdir(dir, 0o755); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	info, err := os.Lstat(dir)
	if err != nil {
		return "", err
	}
	if owner, ok := info.Sys().(*syscall.Stat_t); !ok || int(owner.Uid) != os.Geteuid() || !info.IsDir() || info.Mode()&0o022 != 0 {
		return "", fmt.Errorf("%s is not a directory that only this user can write", dir)
	}
	return dir, nil
}

// create makes the entry appear whole, since other runs may be reading the tree.
func (e entry) create(root string) error {
	path := root + e.path
	if err := os.MkdirAll(filepath.Dir(path), 0o755); err != nil {
		return err
	}
	draft := fmt.Sprint(root, ".", os.Getpid())
	_ = os.Remove(draft) // left by a run that was killed
	var err error
	switch {
	case e.target != "":
		err = os.Symlink(e.target, draft)
	case strings.HasPrefix(e.text, liveMark):
		err = os.WriteFile(draft, []byte(e.text+"\n"), 0o444|os.ModeSticky)
	default:
		err = os.WriteFile(draft, []byte(e.text+"\n"), 0o444)
	}
	if err != nil {
		return err
	}
	return os.Rename(draft, path)
}
