package testenv_test

import (
	"bytes"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/gopacket/gopacket/pcapgo"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/internal/link"
	"github.com/xroce/xroce/internal/pattern"
	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs/congestion"
)

func startSwitch(t *testing.T, ports ...fabric.Port) *testenv.Switch {
	return testenv.StartSwitch(t, testenv.SwitchConfig{Ports: ports}, testenv.Options{})
}

func TestSwitchCarriesTheKernelsTraffic(t *testing.T) {
	s := startSwitch(t, make([]fabric.Port, 3)...)
	checkReach(t, s.Hosts[0], s.Hosts[1])
	checkReach(t, s.Hosts[2], s.Hosts[0])

	t.Run("multicast", func(t *testing.T) {
		var members []*net.UDPConn
		for _, host := range s.Hosts[1:] {
			members = append(members, listen(t, host, netip.IPv6Unspecified(), otherPort))
		}
		allNodes := netip.IPv6LinkLocalAllNodes().WithZone(strconv.Itoa(s.Hosts[0].Index))
		_, err := listen(t, s.Hosts[0], s.Hosts[0].IPv6, 0).WriteToUDPAddrPort([]byte("x"), netip.AddrPortFrom(allNodes, otherPort))
		must(t, err)
		for _, member := range members {
			_, err := member.Read(make([]byte, 1))
			must(t, err)
		}
	})
	t.Run("VLAN tags", func(t *testing.T) {
		var capture *pcapgo.EthernetHandle
		must(t, s.Hosts[1].Do(func() (err error) {
			capture, err = pcapgo.NewEthernetHandle(s.Hosts[1].Interface)
			return err
		}))
		defer capture.Close()
		defer time.AfterFunc(patience, func() { capture.Close() }).Stop()
		var socket *os.File
		must(t, s.Hosts[0].Do(func() (err error) {
			socket, err = link.BindPacket(s.Hosts[0].Index)
			return err
		}))
		defer socket.Close()
		payload := []byte("\x88\xb5, which is for experiments, and enough text to fill a frame")
		_, err := socket.Write(slices.Concat(s.Hosts[1].MAC, s.Hosts[0].MAC, []byte{0x81, 0, 0x60, 7}, payload))
		must(t, err)
		for {
			frame, info, err := capture.ReadPacketData()
			must(t, err)
			if bytes.HasSuffix(frame, payload) {
				if len(info.AncillaryData) != 1 || info.AncillaryData[0] != 7 {
					t.Errorf("the tag came as %v", info.AncillaryData)
				}
				return
			}
		}
	})
}

func TestSwitchSlowsAndDamagesTCP(t *testing.T) {
	const size, rate, delay = 4 << 20, 200 * congestion.Mbps, 2 * time.Millisecond
	s := startSwitch(t, fabric.Port{}, fabric.Port{Delay: delay})
	server, client := s.Hosts[0], s.Hosts[1]
	var listener net.Listener
	must(t, server.Do(func() (err error) {
		listener, err = net.Listen("tcp", ":0")
		return err
	}))
	defer listener.Close()
	var out net.Conn
	start := time.Now()
	must(t, client.Do(func() (err error) {
		_, port, _ := net.SplitHostPort(listener.Addr().String())
		out, err = net.DialTimeout("tcp", net.JoinHostPort(server.IPv4.String(), port), patience)
		return err
	}))
	if took := time.Since(start); took < delay {
		t.Errorf("connecting took %v", took)
	}
	in, err := listener.Accept()
	must(t, err)
	defer in.Close()

	must(t, s.SetPort(server, fabric.Port{Rate: rate, Faults: fabric.Faults{Loss: 0.03, Corrupt: 0.03, Reorder: 0.03}}))
	s.SampleQueue(server, time.Millisecond)
	start = time.Now()
	go func() {
		defer out.Close()
		sent := make([]byte, size)
		pattern.Seed(1).Fill(sent)
		_, _ = out.Write(sent) // The reader finds what is missing.
	}()
	must(t, in.SetDeadline(time.Now().Add(patience)))
	got, err := io.ReadAll(in)
	must(t, err)
	must(t, pattern.Seed(1).Check(got))
	if took := time.Since(start); len(got) != size || took < rate.Time(size) {
		t.Errorf("%d bytes came in %v", len(got), took)
	}
	stats := s.PortStats(server)
	if stats.Lost == 0 || stats.Corrupted == 0 || stats.PeakDepth == 0 || stats.Bytes/stats.Frames > testenv.DefaultMTU+14 {
		t.Errorf("stats %+v", stats)
	}
	if samples := len(s.QueueSamples(server)); samples < int(rate.Time(size)/time.Millisecond) {
		t.Errorf("only %d samples of the queue", samples)
	}
}

func TestSwitchLetsXDPAnswer(t *testing.T) {
	s := startSwitch(t, fabric.Port{Rate: congestion.Gbps}, fabric.Port{Delay: 100 * time.Microsecond})
	a, b := s.Hosts[0], s.Hosts[1]
	for _, host := range s.Hosts {
		if status := xrocetest.Attach(t, host, agent.Config{Mode: loader.Native}).Status(); status.Mode != "native" || !status.XDPReplies {
			t.Errorf("mode %s, replies from XDP %t", status.Mode, status.XDPReplies)
		}
	}
	xrocetest.Connect(t, xrocetest.Open(t, a), a.IPv4, xrocetest.Open(t, b), b.IPv4)
}
