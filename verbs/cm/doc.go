// Package cm connects QPs by address and port, with the standard RDMA connection
// manager. The peer may be xroce, Soft-RoCE or a hardware NIC.
//
// Everything starts from a [Host], and there are three ways to use one:
//
//   - [Host.DialStream] and [Host.ListenStream] give a net.Conn over RDMA.
//   - [Host.Dial] and [Host.Listen] connect a QP of the program's own.
//   - [Host.NewID] and [Channel] are event-driven, and match librdmacm call for call.
//
// Errors wrap the errno that librdmacm would give, so errors.Is works with
// syscall.ECONNREFUSED, EADDRINUSE, ETIMEDOUT and the like. Every type is safe
// for concurrent use.
package cm
