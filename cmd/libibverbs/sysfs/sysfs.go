// Package sysfs names devices as libibverbs programs see them, and builds the few
// files under /sys and /dev that such programs look for. The front library sends
// them to that tree, so the host's own files are not touched.
package sysfs

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
)

const (
	// RootVariable names the tree to the front library.
	RootVariable = "XROCE_SYSFS"
	// VerboseVariable asks the library to print why each failed call failed.
	VerboseVariable = "XROCE_VERBOSE"
	// GIDs is the length of a device's GID table.
	GIDs = 64

	prefix = "xroce_"
)

// DeviceName returns the name of an interface's device.
func DeviceName(iface string) string { return prefix + iface }

// Interface undoes DeviceName.
func Interface(device string) string { return strings.TrimPrefix(device, prefix) }

// DevicePath returns the directory that describes an interface's device.
func DevicePath(iface string) string { return "/sys/class/infiniband/" + DeviceName(iface) }

// VerbsPath returns the directory that describes its character device.
func VerbsPath(iface string) string { return "/sys/class/infiniband_verbs/" + DeviceName(iface) }

// entry is a file with some text, or a symbolic link.
type entry struct{ path, text, target string }

// describe leaves out all that can change, so that a tree is never out of date.
func describe(iface string) []entry {
	device := DevicePath(iface)
	entries := []entry{
		{path: "/dev/infiniband/" + DeviceName(iface), target: os.DevNull},
		{path: VerbsPath(iface) + "/ibdev", text: DeviceName(iface)},
		{path: device + "/node_type", text: "1: CA"},
		{path: device + "/board_id", text: "xroce"},
		{path: device + "/device/net/" + iface, target: "/sys/class/net/" + iface},
		{path: device + "/ports/1/link_layer", text: "Ethernet"},
	}
	for i := range GIDs {
		entries = append(entries,
			entry{path: device + "/ports/1/gid_attrs/types/" + strconv.Itoa(i), text: "RoCE v2"},
			entry{path: device + "/ports/1/gid_attrs/ndevs/" + strconv.Itoa(i), text: iface})
	}
	return entries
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
	dir, err := filepath.Abs(filepath.Join(os.TempDir(), fmt.Sprint("xroce-", os.Geteuid())))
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
	if e.target != "" {
		err = os.Symlink(e.target, draft)
	} else {
		err = os.WriteFile(draft, []byte(e.text+"\n"), 0o444)
	}
	if err != nil {
		return err
	}
	return os.Rename(draft, path)
}
