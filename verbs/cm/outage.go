package cm

import (
	"cmp"
	"time"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/rdma"
)

const (
	defaultStreamOutage = time.Minute
	maxStreamOutage     = 12 * time.Hour
)

// SetStreamOutage sets how long an outage the streams that are made from now on outlive.
// The default is a minute. With data unacknowledged, a stream fails with ETIMEDOUT after
// up to about twice that, and after 3 s at the soonest. It has no effect on iWARP.
func (h *Host) SetStreamOutage(outage time.Duration) error {
	if outage <= 0 || outage > maxStreamOutage {
		return fail(unix.EINVAL, "a stream cannot be made to outlive an outage of %v; give a time above 0, and up to %v", outage, maxStreamOutage)
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	h.streamOutage = outage
	return nil
}

// streamACKTimeout spreads the retries over the outage. A long timeout does not slow the
// repair of a loss, since both ends of a stream are xroce, and probe well before it.
func (h *Host) streamACKTimeout() uint8 {
	if h.iwarp != nil {
		return 0
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	code := uint8(defaultACKTimeout)
	for maxRetries*rdma.Timeout(code) < cmp.Or(h.streamOutage, defaultStreamOutage) {
		code++
	}
	return code
}
