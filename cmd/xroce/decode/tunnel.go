package decode

import (
	"encoding/binary"
	"errors"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
)

const (
	vxlanPort = 4789
	// linuxVXLANPort is the default of Linux, and so of Flannel and Cilium.
	linuxVXLANPort = 8472
	genevePort     = 6081

	etherTypeERSPANIII layers.EthernetType = 0x22eb
	etherTypeRoCEv1    layers.EthernetType = 0x8915
)

var layerTypeERSPANIII = gopacket.RegisterLayerType(1000+int(etherTypeERSPANIII), gopacket.LayerTypeMetadata{Name: "ERSPAN Type III"})

// udpLayer goes by the destination port alone, since the source port is only entropy.
type udpLayer struct{ layers.UDP }

func (u *udpLayer) NextLayerType() gopacket.LayerType {
	switch u.DstPort {
	case vxlanPort, linuxVXLANPort:
		return layers.LayerTypeVXLAN
	case genevePort:
		return layers.LayerTypeGeneve
	default:
		return gopacket.LayerTypePayload
	}
}

type greLayer struct{ layers.GRE }

func (g *greLayer) NextLayerType() gopacket.LayerType {
	if g.Protocol == etherTypeERSPANIII {
		return layerTypeERSPANIII
	}
	return g.GRE.NextLayerType()
}

// A tunnelLayer skips a header of which only the length matters, and what follows it.
type tunnelLayer struct {
	kind gopacket.LayerType
	// measure gets at least the fixed part, and returns the length of the options.
	fixed   int
	measure func(header []byte) (options int, next gopacket.LayerType)

	payload []byte
	next    gopacket.LayerType
}

var errCutShort = errors.New("the tunnel's header is cut short")

func (t *tunnelLayer) CanDecode() gopacket.LayerClass    { return t.kind }
func (t *tunnelLayer) NextLayerType() gopacket.LayerType { return t.next }
func (t *tunnelLayer) LayerPayload() []byte              { return t.payload }

func (t *tunnelLayer) DecodeFromBytes(data []byte, _ gopacket.DecodeFeedback) error {
	if len(data) < t.fixed {
		return errCutShort
	}
	options, next := t.measure(data)
	if len(data) < t.fixed+options {
		return errCutShort
	}
	t.payload, t.next = data[t.fixed+options:], next
	return nil
}

// newGeneve reads RFC 8926. gopacket's own layer cannot count past 255 bytes.
func newGeneve() *tunnelLayer {
	return &tunnelLayer{kind: layers.LayerTypeGeneve, fixed: 8, measure: func(h []byte) (int, gopacket.LayerType) {
		return int(h[0]&0x3f) * 4, layers.EthernetType(binary.BigEndian.Uint16(h[2:])).LayerType()
	}}
}

// newERSPANIII reads draft-foschiano-erspan. The frame may be a bare IP packet.
func newERSPANIII() *tunnelLayer {
	const fixed, frameTypeIP = 12, 2
	return &tunnelLayer{kind: layerTypeERSPANIII, fixed: fixed, measure: func(h []byte) (int, gopacket.LayerType) {
		subheader := int(h[11]&1) * 8
		if h[10]>>2&0x1f == frameTypeIP {
			return subheader, ipLayer(h[min(len(h), fixed+subheader):])
		}
		return subheader, layers.LayerTypeEthernet
	}}
}

func ipLayer(packet []byte) gopacket.LayerType {
	if len(packet) > 0 && packet[0]>>4 == 6 {
		return layers.LayerTypeIPv6
	}
	return layers.LayerTypeIPv4
}
