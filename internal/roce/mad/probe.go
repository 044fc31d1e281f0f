package mad

// Probe returns a message that any connection manager answers, and that changes nothing: a
// DREQ for no connection. The answer is a DREP with the same transaction ID (IBA 12.9.7).
func Probe(transaction uint64) *Message {
	return &Message{Kind: DREQ, Transaction: transaction, LocalID: CommID(transaction) | 1}
}
