package congestion

import "fmt"

// Named returns the algorithm that xroce attach --cc knows by a name, with its
// default parameters. The name "" is the default algorithm.
func Named(name string) (Algorithm, error) {
	switch name {
	case "", "delay":
		return Delay{}.Algorithm(), nil
	case "compete":
		return Delay{Compete: true}.Algorithm(), nil
	case "dcqcn":
		return DCQCN{}.Algorithm(), nil
	case "none":
		return None, nil
	default:
		return nil, fmt.Errorf("there is no congestion control called %q; use delay, compete, dcqcn or none", name)
	}
}
