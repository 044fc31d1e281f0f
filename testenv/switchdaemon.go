package testenv

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/testenv/fabric"
)

const (
	// switchSocket is abstract, and so belongs to the switch's namespace.
	switchSocket = "@xroce-testenv-switch"
	// orphanCheck is how often the switch's process looks whether it still has a port.
	orphanCheck   = time.Second
	statusTimeout = 5 * time.Second
)

// ErrNoSwitch reports that the lasting network, if there is one, has no running switch.
var ErrNoSwitch = errors.New("no test switch is running")

// SwitchStatus describes the lasting network's switch.
type SwitchStatus struct {
	Config SwitchConfig
	// Stats has the counts of the port towards each host.
	Stats    []fabric.Stats
	Accuracy Accuracy
}

// UpSwitch is Up for hosts on a Switch, which runs as a process until Down.
func UpSwitch(config SwitchConfig, opts Options) ([]NamedHost, error) {
	if _, err := config.model(); err != nil {
		return nil, err
	}
	return up(len(config.Ports), opts, &config)
}

func buildNamedSwitch(config SwitchConfig, opts Options) error {
	s, err := wireSwitch(config, opts)
	if err != nil {
		return err
	}
	// Closing kills what runs inside, so the switch's process starts afterwards.
	if err := errors.Join(s.name(), s.network.Close()); err != nil {
		return err
	}
	inside, err := openNamespace(filepath.Join(namesDir, SwitchName))
	if err != nil {
		return err
	}
	defer inside.file.Close()
	return startSwitchProcess(inside, config)
}

// startSwitchProcess returns when the process closes its standard error, which it
// does with nothing written once it forwards.
func startSwitchProcess(inside *Namespace, config SwitchConfig) error {
	encoded, err := json.Marshal(config)
	if err != nil {
		return err
	}
	cmd := inside.Command(context.Background(), thisProgram, string(encoded))
	cmd.Args[len(cmd.Args)-2] = switchRole
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Setsid: true}
	stderr, err := cmd.StderrPipe()
	if err == nil {
		err = cmd.Start()
	}
	if err != nil {
		return fmt.Errorf("start the switch: %w", err)
	}
	complaint, err := io.ReadAll(stderr)
	go func() { _ = cmd.Wait() }() // It ends by being killed.
	if len(complaint) > 0 {
		return errors.New(strings.TrimSpace(string(complaint)))
	}
	return err
}

// runSwitch is the main function of the switch's process.
func runSwitch(encoded string) error {
	var status SwitchStatus
	if err := json.Unmarshal([]byte(encoded), &status.Config); err != nil {
		return err
	}
	forwarder, err := startForwarding(status.Config)
	if err != nil {
		return err
	}
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: switchSocket})
	if err != nil {
		return err
	}
	if err := unix.Dup3(unix.Stdout, unix.Stderr, 0); err != nil {
		return err
	}
	for hasPorts() {
		_ = listener.SetDeadline(time.Now().Add(orphanCheck))
		conn, err := listener.Accept()
		if err != nil {
			continue
		}
		status.Stats, status.Accuracy = nil, forwarder.Accuracy()
		forwarder.Do(func(model *fabric.Switch, now time.Duration) {
			for id := range status.Config.Ports {
				status.Stats = append(status.Stats, model.Stats(now, fabric.PortID(id)))
			}
		})
		// An error here means that the caller has gone.
		_ = conn.SetDeadline(time.Now().Add(statusTimeout))
		_ = json.NewEncoder(conn).Encode(status)
		_ = conn.Close()
	}
	return nil
}

// hasPorts is false once the hosts have been removed by other means than Down.
func hasPorts() bool {
	interfaces, err := net.Interfaces()
	return err != nil || slices.ContainsFunc(interfaces, func(i net.Interface) bool { return i.Flags&net.FlagLoopback == 0 })
}

// withSwitchProcess calls f with a connection to the switch's process.
func withSwitchProcess(f func(inside *Namespace, conn *net.UnixConn) error) error {
	inside, err := openNamespace(filepath.Join(namesDir, SwitchName))
	if errors.Is(err, os.ErrNotExist) {
		return ErrNoSwitch
	} else if err != nil {
		return err
	}
	defer inside.file.Close()
	return inside.Do(func() error {
		conn, err := net.DialUnix("unix", nil, &net.UnixAddr{Name: switchSocket})
		if err != nil {
			return ErrNoSwitch
		}
		defer conn.Close()
		return errors.Join(conn.SetDeadline(time.Now().Add(statusTimeout)), f(inside, conn))
	})
}

// AskSwitch returns the settings and counts of the lasting network's switch.
func AskSwitch() (status SwitchStatus, err error) {
	err = withSwitchProcess(func(_ *Namespace, conn *net.UnixConn) error { return json.NewDecoder(conn).Decode(&status) })
	return status, err
}

// runsSwitch reports whether the lasting network has this switch or, for nil, none.
func runsSwitch(want *SwitchConfig) bool {
	if want == nil {
		err := withNamedLink(SwitchName, bridgeInterface, func(netlink.Link) error { return nil })
		return err == nil || errors.Is(err, os.ErrNotExist)
	}
	status, err := AskSwitch()
	return err == nil && status.Config.Seed == want.Seed && reflect.DeepEqual(status.Config.Ports, want.Ports)
}

// stopSwitchProcess returns once the process has ended.
func stopSwitchProcess() error {
	return withSwitchProcess(func(inside *Namespace, conn *net.UnixConn) error {
		socket, err := conn.File()
		if err != nil {
			return err
		}
		defer socket.Close()
		peer, err := unix.GetsockoptUcred(int(socket.Fd()), unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err == nil {
			killIfInside(int(peer.Pid), []namespaceID{inside.id})
		}
		return err
	})
}
