package rdma

// PSN is a packet sequence number. It counts modulo 2^24.
type PSN uint32

// MaxPSN is the last PSN before the wrap.
const MaxPSN PSN = 1<<24 - 1

// Add returns the PSN n packets after p.
func (p PSN) Add(n uint32) PSN { return (p + PSN(n)) & MaxPSN }

// Sub returns how many packets p is ahead of q, from -2^23 to 2^23-1.
func (p PSN) Sub(q PSN) int32 { return int32(p-q) << 8 >> 8 }
