package xdp_test

import (
	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"

	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/test/rig"
	"github.com/xroce/xroce/verbs"
)

// attached is a probe of the program that a real interface runs.
type attached struct {
	*probe
	program *ebpf.Program
}

func probeAttached(c *rig.Case) attached {
	var id ebpf.ProgramID
	c.Check(c.B.Host.Do(func() error {
		iface, err := netlink.LinkByName(c.B.Host.Interface)
		if err == nil {
			id = ebpf.ProgramID(iface.Attrs().Xdp.ProgId)
		}
		return err
	}))
	peer, qp := c.Connect(verbs.RC)
	envelope := wire.Envelope{Source: c.Addr(c.A), Dest: c.Addr(c.B), HopLimit: 9, SourcePort: 1234}
	return attached{
		probe:   &probe{Case: c, qp: qp, peer: peer, psn: rig.FirstPSN, envelope: envelope},
		program: rig.Keep(c, rig.Must(ebpf.NewProgramFromID(id))),
	}
}

// run gives the program a frame, of which only linear bytes are in the first buffer.
func (a attached) run(frame []byte, linear int) (link.Verdict, []byte, error) {
	type xdpMetadata struct{ Data, DataEnd, DataMeta, Ingress, Queue, Egress uint32 }
	options := ebpf.RunOptions{Data: frame, DataOut: make([]byte, link.MaxFrame), Context: xdpMetadata{DataEnd: uint32(linear)}}
	verdict, err := a.program.Run(&options)
	return link.Verdict(verdict), options.DataOut, err
}
