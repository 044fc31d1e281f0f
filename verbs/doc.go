// Package verbs is RDMA for Go programs, on any network interface. It needs no
// privilege, and nothing attached.
//
// [Open] a [Device] and make a [PD] in it. Take memory from [PD.Alloc], which XDP
// reads and writes on its own, or [PD.Register] any other. Make a [CQ] and a [QP],
// swap an [Endpoint] with the peer and [QP.Connect]; package cm does that by
// address and port. Then post work with [QP.PostSend] and [QP.PostRecv], and
// collect it with [CQ.Poll] or [CQ.Wait]. Posting and polling do not allocate.
//
// Every type is safe for concurrent use. The objects of one Device share a lock,
// so goroutines that must never wait for each other should each open their own.
//
// The goroutine that posts also transmits, and the one that polls also does what
// XDP has left for the library. A background goroutine takes over whenever
// nobody polls, so a program may sleep at any time.
package verbs
