package conform

import (
	"context"
	"fmt"
	"strconv"
	"strings"

	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/verbs"
)

// Numbers reaches a device whose QP somebody else has set up.
type Numbers struct {
	QPN, PeerQPN wire.QPN
	// PSN is the first that the device expects, and PeerPSN the first that it sends.
	PSN, PeerPSN wire.PSN
	MTU          wire.MTU
	// Buffer and Access are the device's. The Len is 0 if it has none.
	Buffer verbs.Region
	Access verbs.Access
	// Receives says that the device keeps receives of several packets posted.
	Receives bool
	// Reset is a command for the shell that gives the device a new QP, or "". What it can
	// set shows in the placeholders that it has.
	Reset string

	used bool
}

var requestNames = map[wire.Operation]string{wire.Undefined: "none", wire.Send: "send", wire.Write: "write", wire.Read: "read", wire.FetchAdd: "fetch-add"}

func (n *Numbers) sets(placeholders ...string) bool {
	for _, p := range placeholders {
		if !strings.Contains(n.Reset, p) {
			return false
		}
	}
	return true
}

func (n *Numbers) lacks(want *needs) string {
	const only = "it needs a --reset command that takes "
	switch {
	case want.memory && n.Buffer.Len < bufferPackets*uint64(n.MTU):
		return fmt.Sprintf("it needs a buffer of %d bytes at the device; give --peer-address, --peer-rkey and --peer-size", bufferPackets*n.MTU)
	case want.access&^n.Access != 0:
		return "it needs a right that --peer-access leaves out"
	case want.denied&n.Access != 0 && !n.sets("{access}"):
		return only + "{access}, or a --peer-access without that right"
	case want.wrap && !n.sets("{psn}") && (want.request != wire.Undefined || n.PSN != wrapPSN):
		return only + "{psn}"
	case want.receives == shortReceives && !n.sets("{receive-size}"):
		return only + "{receive-size}"
	case want.receives != anyReceives && !n.sets("{receives}") && (want.receives != noReceives) != n.Receives:
		return only + "{receives}, or the other choice of --peer-receives"
	case want.request != wire.Undefined && !n.sets("{op}", "{length}"):
		return only + "{op} and {length}"
	case want.fewRetries && !n.sets("{retries}"):
		return only + "{retries}"
	}
	return ""
}

func (n *Numbers) shares(*needs) bool { return n.Reset == "" }

func (n *Numbers) connect(ctx context.Context, want *needs) (_ *connection, err error) {
	c := &connection{qpn: n.QPN, peerQPN: n.PeerQPN, psn: n.PSN, peerPSN: n.PeerPSN, mtu: n.MTU, buffer: n.Buffer, access: n.Access &^ want.denied}
	if n.Reset == "" && n.used {
		return nil, spentError("an earlier case has ended the QP; give a --reset command")
	}
	n.used = true
	if n.Reset == "" {
		return c, nil
	}
	if want.wrap && n.sets("{psn}") {
		c.psn = wrapPSN
	}
	if n.sets("{psn}") {
		c.peerPSN = c.psn
	}
	c.close, err = runReset(ctx, n.command(c, want))
	return c, err
}

func (n *Numbers) command(c *connection, want *needs) string {
	receives, receiveSize, retries := 16, bufferPackets*int(n.MTU), 7
	switch want.receives {
	case noReceives:
		receives = 0
	case shortReceives:
		receiveSize = shortLength
	default:
	}
	if want.fewRetries {
		retries = fewRetries
	}
	rights := []string{}
	for i, name := range []string{"write", "read", "atomic"} {
		if c.access&(verbs.RemoteWrite<<i) != 0 {
			rights = append(rights, name)
		}
	}
	if len(rights) == 0 {
		rights = append(rights, "none")
	}
	return strings.NewReplacer(
		"{psn}", fmt.Sprint(c.psn), "{access}", strings.Join(rights, ","),
		"{receives}", strconv.Itoa(receives), "{receive-size}", strconv.Itoa(receiveSize),
		"{op}", requestNames[want.request], "{length}", strconv.Itoa(want.length(n.MTU)), "{retries}", strconv.Itoa(retries),
	).Replace(n.Reset)
}
