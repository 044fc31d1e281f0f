package decode

import (
	"slices"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"

	"github.com/xroce/xroce/internal/roce/wire"
)

// A vantage is where a frame was seen. One packet may pass several, as with
// `tcpdump -i any` on a bridge, and is not resent for that.
type vantage struct {
	iface    int
	ifindex  uint32
	outgoing bool
}

// A datagram is a RoCE packet from its IP header on, as far as it was captured.
type datagram struct {
	ip []byte
	// headerLen covers IP and UDP, and length is the whole as UDP gives it.
	headerLen, length int
	vlan              wire.VLAN
	vantage           vantage
}

// A peeler finds RoCE under link headers, VLAN tags and the tunnels that mirror
// and carry it.
type peeler struct {
	parsers map[gopacket.LayerType]*gopacket.DecodingLayerParser
	found   []gopacket.LayerType

	ethernet layers.Ethernet
	sll      layers.LinuxSLL
	sll2     layers.LinuxSLL2
	tag      layers.Dot1Q
	ipv4     layers.IPv4
	ipv6     layers.IPv6
	udp      udpLayer
	tcp      layers.TCP
}

func newPeeler() *peeler {
	p := &peeler{parsers: map[gopacket.LayerType]*gopacket.DecodingLayerParser{}}
	outermost := []gopacket.DecodingLayer{&p.ethernet, &layers.Loopback{}, &p.sll, &p.sll2, &p.ipv4, &p.ipv6}
	all := append(slices.Clone(outermost), &p.tag, &p.udp, &p.tcp, &greLayer{}, &layers.ERSPANII{}, newERSPANIII(), &layers.VXLAN{}, newGeneve())
	for _, layer := range outermost {
		first := layer.CanDecode().LayerTypes()[0]
		p.parsers[first] = gopacket.NewDecodingLayerParser(first, all...)
		p.parsers[first].IgnoreUnsupported = true
	}
	return p
}

// firstLayer returns LayerTypeZero for a link that cannot be read.
func firstLayer(f *frame) gopacket.LayerType {
	switch f.link {
	case layers.LinkTypeEthernet:
		return layers.LayerTypeEthernet
	case layers.LinkTypeLinuxSLL:
		return layers.LayerTypeLinuxSLL
	case layers.LinkTypeLinuxSLL2:
		return layers.LayerTypeLinuxSLL2
	case layers.LinkTypeNull, layers.LinkTypeLoop:
		return layers.LayerTypeLoopback
	case layers.LinkTypeRaw, layers.LinkTypeIPv4, layers.LinkTypeIPv6:
		return ipLayer(f.data)
	default:
		return gopacket.LayerTypeZero
	}
}

func (p *peeler) peel(first gopacket.LayerType, f *frame) (d datagram, ok bool) {
	_ = p.parsers[first].DecodeLayers(f.data, &p.found) // what it got through says enough
	n := len(p.found)
	if n < 2 || p.found[n-1] != layers.LayerTypeUDP || p.udp.DstPort != wire.UDPPort {
		return d, false
	}
	header := p.ipv4.Contents
	if p.found[n-2] == layers.LayerTypeIPv6 {
		header = p.ipv6.Contents
	}
	d.ip = f.data[offsetIn(f.data, header):]
	d.headerLen = offsetIn(d.ip, p.udp.Contents) + len(p.udp.Contents)
	d.length = offsetIn(d.ip, p.udp.Contents) + int(p.udp.Length)
	if slices.Contains(p.found, layers.LayerTypeDot1Q) {
		d.vlan = wire.VLAN(p.tag.VLANIdentifier)
	}
	d.vantage.iface = f.iface
	switch first {
	case layers.LayerTypeLinuxSLL:
		d.vantage.outgoing = p.sll.PacketType == layers.LinuxSLLPacketTypeOutgoing
	case layers.LayerTypeLinuxSLL2:
		d.vantage.ifindex, d.vantage.outgoing = p.sll2.InterfaceIndex, p.sll2.PacketType == layers.LinuxSLL2PacketTypeOutgoing
	}
	return d, true
}

// foundRoCEv1 follows a peel that has found no datagram.
func (p *peeler) foundRoCEv1() bool {
	if len(p.found) == 0 {
		return false
	}
	switch p.found[len(p.found)-1] {
	case layers.LayerTypeEthernet:
		return p.ethernet.EthernetType == etherTypeRoCEv1
	case layers.LayerTypeDot1Q:
		return p.tag.Type == etherTypeRoCEv1
	case layers.LayerTypeLinuxSLL:
		return p.sll.EthernetType == etherTypeRoCEv1
	case layers.LayerTypeLinuxSLL2:
		return p.sll2.ProtocolType == etherTypeRoCEv1
	default:
		return false
	}
}

// offsetIn returns where a slice of whole starts.
func offsetIn(whole, part []byte) int { return cap(whole) - cap(part) }
