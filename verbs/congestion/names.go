package congestion

import "fmt"

// Named returns the algorithm that xroce attach --cc knows by a name, with its
// default parameters. The name "" is the default algorithm.
func Named(name string) (Algorithm, error) {
	switch name {
	case "", "none":
		return None, nil
	default:
		return nil, fmt.Errorf("there is no congestion control called %q; use none", name)
	}
}
