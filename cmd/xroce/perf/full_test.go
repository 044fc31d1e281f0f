//go:build full

package perf

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
)

// A host that vanishes sends no FIN and no DREQ, and a passive server has no
// packets of its own to miss an answer to.
func TestPeerVanishes(t *testing.T) {
	for _, throughCM := range []bool{false, true} {
		t.Run(fmt.Sprint("-R=", throughCM), func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
			defer cancel()
			server := Options{Test: Test{Verb: Write}, Size: new(1000), Duration: time.Hour, RateLimit: 0.001, CM: throughCM}
			client := server
			client.Server = r.B.IPv4.String()
			ended := make(chan outcome, 2)
			go func() { ended <- runOn(ctx, r.B, r.server, server) }()
			go func() { ended <- runOn(ctx, r.A, r.client, client) }()
			xrocetest.Eventually(t, "traffic", func() bool {
				counters, err := r.serverAgent.Counters()
				return err == nil && counters["placed_in_xdp"] > 100
			})
			xrocetest.IP(t, r.A.Namespace, "link set "+r.A.Interface+" down")
			for range 2 {
				if err := (<-ended).err; err == nil || ctx.Err() != nil {
					t.Errorf("an end did not notice: %v", err)
				} else {
					t.Log(err)
				}
			}
		})
	}
}
