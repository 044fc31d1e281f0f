package requester

// Unanswered reports whether any packet that has been sent awaits its answer.
func (r *Requester) Unanswered() bool { return r.unacked < r.sent }

// Oldest describes the oldest packet that is unanswered: the payload that it carries or,
// if it fetches, the most that a packet of its response does. There must be one.
func (r *Requester) Oldest() (payload uint32, fetches bool) {
	e := r.at(r.acked)
	offset := uint32(r.unacked-e.first) * uint32(r.MTU)
	return min(e.Length-offset, uint32(r.MTU)), e.fetches()
}
