package agent

import (
	"fmt"
	"time"
)

const namespaceInterval = 500 * time.Millisecond

// watchNamespace stops the agent when its namespace loses the last of its names.
// `ip netns delete` does no more than that, and the agent itself would keep the
// namespace and its interfaces alive for ever, where nobody can reach them.
func (a *Agent) watchNamespace(names []string) {
	if len(names) == 0 {
		return
	}
	ticker := time.NewTicker(namespaceInterval)
	defer ticker.Stop()
	for !a.namespace.Deleted(names) {
		select {
		case <-a.stopping:
			return
		case <-ticker.C:
		}
	}
	a.stop(fmt.Errorf("the network namespace %q was deleted", names[0]))
}
