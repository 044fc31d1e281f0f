package loader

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
	// Xroce says that an xroce program is attached, with or without an agent.
	Xroce bool
	// Obstacle is a ForeignProgramError, or why a program could not be inspected.
	Obstacle error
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
	features, err := readFeatures(index)
	if err != nil {
		return s, err
	}
	nics, err := openNICReader(h)
	if err != nil {
		return s, err
	}
	defer nics.close()
	nic := nics.read(link, features)
	s = Survey{Native: nic.hasXDP(), NativeUpTo: nic.maxMTU(), NativeObstacles: nic.obstacles()}
	s.DeafPeer = link.Type() == "veth" && features&featureNDOXmit == 0
	program, _, obstacle := h.leftover()
	s.Xroce, s.Obstacle = program != nil, obstacle
	return s, program.Close()
}

func readFeatures(index int) (xdpFeatures, error) {
	d, err := openNetdev()
	if err != nil {
		return 0, err
	}
	defer d.close()
	return d.features(index)
}
