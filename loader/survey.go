package loader

import (
	"slices"

	"github.com/cilium/ebpf"
	"github.com/vishvananda/netlink"
)

// A Survey is what Attach would find on an interface.
type Survey struct {
	// Native says that the driver has XDP.
	Native bool
	// NativeUpTo is the largest MTU at which it does so, or 0 for any.
	NativeUpTo int
	// NativeObstacles names the settings for which it would refuse now, and the remedy.
	NativeObstacles error
	// DeafPeer says that this is a veth whose peer would drop what native XDP sends.
	DeafPeer bool
	// Auto is the mode that Auto would try first. If that is TC, AgainstXDP says why.
	Auto       Mode
	AgainstXDP string
	// Xroce is the xroce program that is attached, with or without an agent, or 0.
	Xroce ebpf.ProgramID
	// Foreign is set if the XDP program is someone else's.
	Foreign *ForeignProgramError
	// Ahead are the programs at tc ingress that get packets before xroce's does.
	Ahead []ebpf.ProgramID
	// Uninspected is why nothing is known of the programs.
	Uninspected error
}

// SurveyInterface looks at an interface of the calling thread's network
// namespace, and changes nothing.
func SurveyInterface(index int) (s Survey, err error) {
	h, err := openHook(index)
	if err != nil {
		return s, err
	}
	defer h.close()
	link, err := h.link()
	if err != nil {
		return s, err
	}
	nic, err := readNIC(h, link)
	if err != nil {
		return s, err
	}
	s = Survey{Native: nic.hasXDP(), NativeUpTo: nic.maxMTU(), NativeObstacles: nic.obstacles(), DeafPeer: nic.deafPeer}
	s.Uninspected = s.inspectPrograms(h, link)
	s.Auto = Native
	if s.AgainstXDP = againstXDP(link, nic, s.Foreign); s.AgainstXDP != "" {
		s.Auto = TC
	}
	return s, nil
}

func (s *Survey) inspectPrograms(h *hook, link netlink.Link) error {
	ours, err := h.residents()
	if err != nil {
		return err
	}
	defer ours.close()
	s.Xroce = ours.first().id
	s.Foreign = foreignXDP(link, ours)
	own, atTC := ours[TC]
	if !atTC {
		return nil
	}
	ids, err := h.tcPrograms()
	s.Ahead = ids[:max(slices.Index(ids, own.id), 0)]
	return err
}

func readNIC(h *hook, link netlink.Link) (nic, error) {
	d, err := openNetdev()
	if err != nil {
		return nic{}, err
	}
	defer d.close()
	nics, err := openNICReader(h)
	if err != nil {
		return nic{}, err
	}
	defer nics.close()
	return nics.read(link, d)
}
