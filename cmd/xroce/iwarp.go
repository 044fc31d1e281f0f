package main

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v2"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/iwarp"
	"github.com/xroce/xroce/internal/iwarp/host"
	"github.com/xroce/xroce/internal/rdma"
)

// An iwarpDevice is an interface, and the iWARP contexts on it that this user may see.
type iwarpDevice struct {
	iface    *net.Interface
	contexts []host.Context
}

// inspected returns the RoCE and the iWARP devices that a command's operand means. An
// interface means both of its devices, and no operand all, as far as they are in use.
func inspected(c *cli.Context) (roce []string, devices []iwarpDevice, err error) {
	if roce, err = namedOrAllDevices(c); err != nil {
		return nil, nil, err
	}
	name, index := c.Args().First(), 0
	if name != "" {
		iface, err := host.FindInterface(name)
		if err != nil {
			return nil, nil, err
		}
		if index = iface.Index; iface.Name != name && strings.HasPrefix(name, host.Prefix) {
			contexts, err := host.Contexts(index)
			return nil, []iwarpDevice{{iface, contexts}}, err
		}
	}
	contexts, err := host.Contexts(index)
	if devices = byInterface(contexts); len(devices) > 0 {
		roce = slices.DeleteFunc(roce, hasNoAgent)
	}
	return roce, devices, err
}

func hasNoAgent(name string) bool {
	_, err := client.Ask(name, protocol.GetStatus)
	return errors.Is(err, client.ErrNoAgent)
}

// byInterface leaves out the contexts whose interface has gone.
func byInterface(contexts []host.Context) (devices []iwarpDevice) {
	for _, c := range contexts {
		if last := len(devices) - 1; last >= 0 && devices[last].iface.Index == c.Index {
			devices[last].contexts = append(devices[last].contexts, c)
		} else if iface, err := net.InterfaceByIndex(c.Index); err == nil {
			devices = append(devices, iwarpDevice{iface, []host.Context{c}})
		}
	}
	return devices
}

func (d *iwarpDevice) name() string { return host.Prefix + d.iface.Name }

// iwarpStatus is what `xroce status --json` prints of an iWARP device.
type iwarpStatus struct {
	Interface string `json:"interface"`
	Index     int    `json:"index"`
	// Mode is "iwarp".
	Mode      string                   `json:"mode"`
	Up        bool                     `json:"up"`
	MAC       string                   `json:"mac"`
	LinkMTU   int                      `json:"link_mtu"`
	Addresses []protocol.AddressStatus `json:"addresses"`
	Contexts  []iwarpContextStatus     `json:"contexts"`
}

type iwarpContextStatus struct {
	PID         int    `json:"pid"`
	UID         uint32 `json:"uid"`
	Command     string `json:"command"`
	Silent      bool   `json:"silent,omitzero"`
	QPs         int    `json:"qps"`
	Connections uint64 `json:"connections"`
}

func (d *iwarpDevice) showStatus(c *cli.Context) error {
	port, err := host.Port(d.iface.Index)
	if err != nil {
		return err
	}
	status := iwarpStatus{
		Interface: d.iface.Name, Index: port.Index, Mode: "iwarp", Up: port.Up, MAC: port.MAC.String(), LinkMTU: port.LinkMTU,
		Addresses: []protocol.AddressStatus{}, Contexts: []iwarpContextStatus{},
	}
	for _, addr := range port.Addresses {
		status.Addresses = append(status.Addresses, protocol.AddressStatus{Address: addr})
	}
	for _, x := range d.contexts {
		status.Contexts = append(status.Contexts, iwarpContextStatus{x.PID, x.UID, x.Command, x.Silent, len(x.QPs), x.Counters.Connected})
	}
	if c.Bool("json") {
		return printJSON(c, status)
	}
	return status.print(c.App.Writer)
}

const silentContext = "the process does not answer; check that it is not stopped"

func (s *iwarpStatus) print(w io.Writer) error {
	table, row := startStatus(w, host.Prefix+s.Interface, s.Up, s.MAC)
	row("mode", "iwarp: over the kernel's TCP, with no agent")
	row("MTU", fmt.Sprint("link ", s.LinkMTU))
	for _, a := range s.Addresses {
		row("address", a.Address.String())
	}
	for _, c := range s.Contexts {
		if c.Silent {
			row("context", fmt.Sprintf("pid %d, uid %d: %s", c.PID, c.UID, silentContext))
		} else {
			row("context", fmt.Sprintf("%s (pid %d, uid %d), %d QPs, %d connected", c.Command, c.PID, c.UID, c.QPs, c.Connections))
		}
	}
	if len(s.Contexts) == 0 {
		row("contexts", "none")
	}
	return table.Flush()
}

// iwarpQP is what `xroce qp --json` prints of an iWARP QP. It has no PSNs.
type iwarpQP struct {
	protocol.Holder
	QPN       rdma.QPN      `json:"qpn"`
	Transport string        `json:"transport"`
	Type      string        `json:"type"`
	State     string        `json:"state"`
	PD        rdma.DomainID `json:"pd"`

	Local     netip.Addr `json:"local,omitzero"`
	LocalPort uint16     `json:"local_port,omitzero"`
	Peer      netip.Addr `json:"peer,omitzero"`
	PeerPort  uint16     `json:"peer_port,omitzero"`
	Revision  uint8      `json:"mpa_revision,omitzero"`
	CRC       bool       `json:"crc"`
	Markers   bool       `json:"markers"`
	IRD       int        `json:"ird"`
	ORD       int        `json:"ord"`

	Rate      uint64 `json:"rate"`
	RoundTrip int64  `json:"rtt_ns"`
	iwarp.Traffic
	Resends uint64 `json:"resends"`
	Waiting string `json:"waiting,omitzero"`
	Error   string `json:"error,omitzero"`
}

func iwarpQPOf(holder protocol.Holder, r *iwarp.QPReport) iwarpQP {
	return iwarpQP{
		Holder: holder, QPN: r.Number, Transport: "iwarp", Type: rdma.RC.String(), State: r.State.String(), PD: r.PD,
		Local: r.Local.Addr(), LocalPort: r.Local.Port(), Peer: r.Peer.Addr(), PeerPort: r.Peer.Port(),
		Revision: r.Terms.Revision, CRC: r.Terms.CRC, Markers: r.Terms.Markers, IRD: r.Terms.IRD, ORD: r.Terms.ORD,
		Rate: uint64(r.RateLimit), RoundTrip: int64(r.RoundTrip), Traffic: r.Traffic, Resends: r.Resends, Waiting: r.Waiting, Error: r.Error,
	}
}

func showIWARPQPs(c *cli.Context, devices []iwarpDevice) error {
	table := tabwriter.NewWriter(c.App.Writer, 0, 0, 2, ' ', 0)
	if !c.Bool("json") {
		fmt.Fprintln(table, "DEVICE\tPROCESS\tQP\tSTATE\tLOCAL\tPEER\tMPA\tIRD/ORD\tRTT\tRESENDS\tNOTE")
	}
	for _, d := range devices {
		for _, x := range d.contexts {
			if x.Silent {
				fmt.Fprintf(c.App.ErrWriter, "xroce: pid %d: %s\n", x.PID, silentContext)
			}
			holder := protocol.Holder{Interface: d.iface.Name, PID: x.PID, Command: x.Command}
			for i := range x.QPs {
				if !c.Bool("json") {
					printIWARPQP(table, d.name(), &holder, &x.QPs[i])
				} else if err := printJSON(c, iwarpQPOf(holder, &x.QPs[i])); err != nil {
					return err
				}
			}
		}
	}
	return table.Flush()
}

func printIWARPQP(w io.Writer, device string, holder *protocol.Holder, qp *iwarp.QPReport) {
	connection := "-\t-\t-\t-"
	if t := &qp.Terms; qp.Peer.IsValid() {
		mpa := fmt.Sprint("v", t.Revision)
		if t.CRC {
			mpa += ",CRC"
		}
		if t.Markers {
			mpa += ",markers"
		}
		connection = fmt.Sprintf("%s\t%s\t%s\t%d/%d", printable(qp.Local.String()), printable(qp.Peer.String()), mpa, t.IRD, t.ORD)
	}
	fmt.Fprintf(w, "%s\t%s\t%#06x\t%s\t%s\t%s\t%d\t%s\n", printable(device), describeHolder(holder), uint32(qp.Number), qp.State, connection,
		describeRoundTrip(qp.RoundTrip), qp.Resends, describeTrouble(&protocol.QPStatus{Waiting: qp.Waiting, Error: qp.Error}))
}

// inspectedCounters returns those of the RoCE device that the operand means or, if it means none,
// of the iWARP devices together.
func inspectedCounters(c *cli.Context) (map[string]uint64, error) {
	roce, devices, err := inspected(c)
	if err != nil {
		return nil, err
	}
	if len(roce) > 0 {
		return client.Ask(c.Args().First(), protocol.GetCounters)
	}
	var contexts []host.Context
	for _, d := range devices {
		contexts = append(contexts, d.contexts...)
	}
	return host.Total(contexts), nil
}
