package verbs

import (
	"github.com/xroce/xroce/internal/rdma"
)

// domain is what a PD and an XRCDomain have in common: things are made in it,
// and XDP checks that they belong together.
type domain struct {
	dev    *Device
	id     rdma.DomainID
	users  int
	closed bool
}

func (d *Device) newDomain() (domain, error) {
	if err := d.enter(nil); err != nil {
		return domain{}, err
	}
	defer d.engine.Unlock()
	d.lastDomain++
	return domain{dev: d, id: d.lastDomain}, nil
}

func (m *domain) close(name string) error {
	if m.dev.enter(&m.closed) != nil {
		return nil
	}
	defer m.dev.engine.Unlock()
	if m.users > 0 {
		return rdma.Errorf(ErrBusy, "the %s still holds %d objects; close them first", name, m.users)
	}
	m.closed = true
	return nil
}

// PD is a protection domain. A QP can use only the memory of its own.
type PD struct{ domain }

// NewPD returns a new protection domain.
func (d *Device) NewPD() (*PD, error) {
	domain, err := d.newDomain()
	if err != nil {
		return nil, err
	}
	return &PD{domain}, nil
}

// Device returns the device that the PD belongs to.
func (pd *PD) Device() *Device { return pd.dev }

// Close destroys the PD, which must be empty.
func (pd *PD) Close() error { return pd.close("PD") }

// XRCDomain ties XRC target QPs to the SRQs that their peers may reach. It
// belongs to one Device.
type XRCDomain struct{ domain }

// NewXRCDomain returns a new XRC domain.
func (d *Device) NewXRCDomain() (*XRCDomain, error) {
	domain, err := d.newDomain()
	if err != nil {
		return nil, err
	}
	return &XRCDomain{domain}, nil
}

// Close destroys the domain, which must be empty.
func (x *XRCDomain) Close() error { return x.close("XRC domain") }

// check reports whether the domain can be used on a device.
func (x *XRCDomain) check(d *Device) error {
	switch {
	case x.dev != d:
		return rdma.Errorf(ErrInvalid, "the XRC domain belongs to another context, and domains cannot be shared")
	case x.closed:
		return rdma.Errorf(ErrClosed, "the XRC domain is closed")
	default:
		return nil
	}
}
