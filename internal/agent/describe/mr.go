package describe

import (
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/maps"
)

var accessNames = []namedBit{
	{maps.AccessLocalWrite, "local-write"},
	{maps.AccessRemoteWrite, "write"},
	{maps.AccessRemoteRead, "read"},
	{maps.AccessRemoteAtomic, "atomic"},
	{maps.AccessFlushGlobal, "flush"},
	{maps.AccessFlushPersistent, "persist"},
	{maps.AccessOnDemand, "on-demand"},
}

// ListMRs describes the regions and the bound windows. It leaves each Holder empty.
func (c Context) ListMRs() []protocol.MRStatus {
	var list []protocol.MRStatus
	for _, record := range c.Keys {
		if record.Access&maps.AccessLive == 0 {
			continue
		}
		mr := protocol.MRStatus{
			Kind: "region", PD: record.Pd, Length: record.Length,
			Access: namesOf(record.Access, accessNames), Memory: "process",
		}
		switch {
		case record.Access&maps.AccessOneQP != 0:
			mr.Kind = "window 2"
		case record.Parent != 0:
			mr.Kind = "window 1"
		}
		if record.Access&maps.AccessDeviceMemory != 0 {
			mr.Memory = "device"
		}
		if c.ShowKeys { // an address would give away the process's layout
			mr.Key, mr.Address = new(wire.Key(record.Key)), new(record.Iova)
		}
		list = append(list, mr)
	}
	return list
}
