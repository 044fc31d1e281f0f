package agent

import "time"

// gatewayInterval is well below the gap between a requester's last retries. When both
// ends have lost their gateway, few are left by the time that a request comes twice.
const gatewayInterval = 100 * time.Millisecond

// watchGateways does for responders what a requester's timeout does for it. A
// responder has no timer, and knows that its answers are lost only by requests
// that come twice. A peer on the link announces itself when it probes us, but a
// gateway that has changed its MAC has to be asked.
func (a *Agent) watchGateways() {
	var seen uint64
	for {
		var next <-chan time.Time
		if a.network.UsesGateways() {
			next = time.After(gatewayInterval)
		}
		select {
		case <-a.stopping:
			return
		case <-a.network.NewGateway():
		case <-next:
		}
		counters, err := a.Counters()
		a.warn("cannot read the counters", err)
		if duplicates := counters["duplicate_requests"]; duplicates > seen {
			seen = duplicates
			a.network.SuspectGateways()
		}
	}
}
