package rawport

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/gopacket/gopacket/pcapgo"
	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/cmd/xroce/capture"
	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/wire"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/maps"
)

// receiveBuffer is a wish. net.core.rmem_max has the last word.
const receiveBuffer = 16 << 20

const dismissTime = 5 * time.Second

type closer func() error

func (c closer) Close() error { return c() }

func (p *Port) fromSocket(receive func(*Packet)) (io.Closer, error) {
	options := []option{{unix.SOL_SOCKET, unix.SO_RCVBUF, receiveBuffer}, {unix.SOL_IP, unix.IP_RECVTOS, 1}}
	if p.Local.Is6() { // where devices send no checksum
		options = append(options[:1], option{unix.SOL_IPV6, unix.IPV6_RECVTCLASS, 1}, option{unix.SOL_UDP, unix.UDP_NO_CHECK6_RX, 1})
	}
	conn, err := p.listen(wire.UDPPort, options)
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, fmt.Errorf("UDP port %d of %s is taken, by Soft-RoCE, another user's xroce, or another xroce peer or conform; end that, or give another address with --local",
			wire.UDPPort, p.Local)
	}
	if err != nil {
		return nil, err
	}
	var reader sync.WaitGroup
	reader.Go(func() { p.failed <- p.readSocket(conn, receive) })
	return closer(func() error {
		defer reader.Wait()
		return conn.Close()
	}), nil
}

func (p *Port) readSocket(conn *net.UDPConn, receive func(*Packet)) error {
	var flow wire.Flow
	datagram, control := make([]byte, 1<<16), make([]byte, 64)
	for {
		n, controlLen, _, from, err := conn.ReadMsgUDPAddrPort(datagram, control)
		if err != nil {
			return err
		}
		if from.Addr().Unmap().WithZone("") != p.Peer || n < wire.BTHLen+wire.ICRCLen {
			continue
		}
		flow.Set(p.Peer, p.Local, from.Port())
		_, intact := flow.Check(datagram[:n], 0)
		envelope := wire.Envelope{Source: p.Peer, Dest: p.Local, SourcePort: from.Port()}
		frame := Frame(envelope, datagram[:n-wire.ICRCLen], Marks{TrafficClass: trafficClass(control[:controlLen]), BadICRC: !intact})
		if packet, ok := Parse(frame, time.Now()); ok {
			receive(packet)
		}
	}
}

// trafficClass reads the only control message. IPv6's is an int, which is little-endian.
func trafficClass(control []byte) uint8 {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil || len(messages) == 0 || len(messages[0].Data) == 0 {
		return 0
	}
	return messages[0].Data[0]
}

// dismissIdleAgent does not wait for one that was started on demand, and whose programs have gone.
func (p *Port) dismissIdleAgent() {
	if p.Agent == nil || !p.Agent.OnDemand || len(p.Agent.Contexts) > 0 {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), dismissTime)
	defer cancel()
	if err := client.Dismiss(ctx, &p.Link, protocol.OnDemandAddress(p.Agent.Index)); !errors.Is(err, client.ErrRefused) {
		p.Agent = nil
	}
}

// checkQPN refuses a number whose packets the device would give to another program, or would not show.
func (p *Port) checkQPN(qpn wire.QPN) error {
	slot, device := maps.SlotOf(qpn), p.Agent
	i := slices.IndexFunc(device.Contexts, func(c protocol.ContextStatus) bool { return c.Slot == slot })
	switch {
	case slot == maps.AgentSlot || i >= 0 && device.Contexts[i].PID == unix.Getpid():
		return nil
	case i >= 0:
		return fmt.Errorf("QP number %#x is in the range of process %d on %s; end that, or choose a number below %#x", uint32(qpn), device.Contexts[i].PID, device.Interface, maps.MaxQPs)
	case device.Mode == loader.Socket.String():
		return fmt.Errorf("xroce holds the UDP port of %s, and drops packets for QP %#x; end its programs and detach it, or choose a number below %#x", device.Interface, uint32(qpn), maps.MaxQPs)
	}
	return nil
}

func (p *Port) fromCapture(qpn wire.QPN, receive func(*Packet)) (io.Closer, error) {
	if hasAddress(p.Agent, p.Peer) {
		return nil, fmt.Errorf("%s is an address of the xroce device on %s, whose own traffic takes no wire; run the two ends in different network namespaces", p.Peer, p.Agent.Interface)
	}
	if err := p.checkQPN(qpn); err != nil {
		return nil, err
	}
	// A capture alone does not keep an agent that was started on demand.
	hold, err := client.Dial(p.Agent.Interface, protocol.CMSession)
	if err != nil {
		return nil, err
	}
	running, err := capture.Start(p.Agent.Interface, capture.Options{})
	if err != nil {
		hold.Close()
		return nil, fmt.Errorf("xroce takes the packets of %s, so they have to be captured: %w", p.Agent.Interface, err)
	}
	ctx, stop := context.WithCancel(context.Background())
	from, to := io.Pipe()
	var workers sync.WaitGroup
	workers.Go(func() {
		_, err := running.Record(ctx, to)
		_ = to.CloseWithError(err) // never fails
	})
	workers.Go(func() {
		p.failed <- p.readCapture(from, receive)
		_ = from.Close() // never fails
	})
	return closer(func() error {
		defer hold.Close()
		stop()
		workers.Wait()
		return running.Close()
	}), nil
}

func (p *Port) readCapture(from io.Reader, receive func(*Packet)) error {
	file, err := pcapgo.NewNgReader(from, pcapgo.NgReaderOptions{})
	if err != nil {
		return err
	}
	for {
		frame, info, err := file.ReadPacketData()
		if err != nil {
			return err
		}
		if packet, ok := Parse(frame, info.Timestamp); ok && packet.Source == p.Peer && packet.Dest == p.Local {
			receive(packet)
		}
	}
}
