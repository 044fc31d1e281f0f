package loader

import (
	"os"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// From linux/netdev.h.
const (
	netdevNAPIGet, netdevNAPISet                = 11, 14
	napiAttrIndex, napiAttrID, napiAttrThreaded = 1, 2, 8
	napiInline, napiBusyPolling                 = 0, 2
)

// A napiThread moves an interface's receive path to a kernel thread, and back.
type napiThread struct {
	netdev *netdev
	index  int
	// setting is the one in sysfs, or nil without CAP_SYS_ADMIN.
	setting *os.File
	was     [1]byte
}

// openNAPIThread is for an interface of the calling thread's network namespace.
// An inherited one may have been left threaded by an agent that died.
func openNAPIThread(name string, index int, inherited bool) (*napiThread, error) {
	d, err := openNetdev()
	if err != nil {
		return nil, err
	}
	n := &napiThread{netdev: d, index: index, was: [1]byte{'0'}}
	if n.setting, err = openSysfs("class/net/" + name + "/threaded"); err == nil && !inherited {
		_, _ = n.setting.Read(n.was[:])
	}
	return n, nil
}

// endNAPIThread ends any thread that an agent in native mode left when it died.
func endNAPIThread(name string, index int) {
	if n, err := openNAPIThread(name, index, true); err == nil {
		n.stop()
		n.close()
	}
}

// start reports whether there now is a thread. One
// that polls is best, as waking it costs the sender more than a packet does, but
// takes Linux 6.19, and a core for each queue.
func (n *napiThread) start() bool { return n.setOnlyQueue(napiBusyPolling) || n.setAll('1') }

func (n *napiThread) stop() {
	n.setOnlyQueue(napiInline)
	n.setAll('0')
}

// close puts the setting back as it was.
func (n *napiThread) close() {
	n.setAll(n.was[0])
	_ = n.setting.Close()
	n.netdev.close()
}

func (n *napiThread) setAll(value byte) bool {
	_, err := n.setting.WriteAt([]byte{value}, 0) // a nil file is an error like any other
	return err == nil
}

func (n *napiThread) setOnlyQueue(mode uint32) bool {
	queues, err := n.netdev.ask(netdevNAPIGet, unix.NLM_F_DUMP, nl.NewRtAttr(napiAttrIndex, nl.Uint32Attr(uint32(n.index))))
	if err != nil || len(queues) != 1 {
		return false
	}
	attrs, _ := nl.ParseRouteAttrAsMap(queues[0][nl.SizeofGenlmsg:]) // the kernel refuses a missing ID
	_, err = n.netdev.ask(netdevNAPISet, unix.NLM_F_ACK,
		nl.NewRtAttr(napiAttrID, attrs[napiAttrID].Value), nl.NewRtAttr(napiAttrThreaded, nl.Uint32Attr(mode)))
	return err == nil
}

// openSysfs opens a file of the calling thread's network namespace, which the
// process's own /sys may not show.
func openSysfs(path string) (*os.File, error) {
	filesystem, err := unix.Fsopen("sysfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, err
	}
	defer unix.Close(filesystem)
	if err := unix.FsconfigCreate(filesystem); err != nil {
		return nil, err
	}
	mount, err := unix.Fsmount(filesystem, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(mount)
	fd, err := unix.Openat(mount, path, unix.O_RDWR|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}
