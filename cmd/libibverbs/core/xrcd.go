package main

// #include "abi.h"
import "C"

import (
	"errors"
	"fmt"
	"net"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/verbs"
)

const xrcdFields = C.IBV_XRCD_INIT_ATTR_FD | C.IBV_XRCD_INIT_ATTR_OFLAGS

// xrcDomain is behind every ibv_xrcd that was opened with the same file.
type xrcDomain struct {
	*verbs.XRCDomain
	// pd holds the target QPs, for which libibverbs names none.
	pd    *verbs.PD
	users int
	// claim is a socket name that stands for the file on this interface. Only one
	// context can hold it, which is how an attempt to share is noticed.
	claim net.Listener
}

// sharedDomains holds those of a context's domains that have a file, by their claim.
type sharedDomains struct {
	mu     sync.Mutex
	byName map[string]*xrcDomain
}

func (c *context) newDomain() (*xrcDomain, error) {
	pd, err := c.NewPD()
	if err != nil {
		return nil, err
	}
	domain, err := c.NewXRCDomain()
	return &xrcDomain{XRCDomain: domain, pd: pd}, err
}

func (c *context) domainFor(fd, flags int) (*xrcDomain, error) {
	if fd == -1 {
		if flags&unix.O_CREAT == 0 {
			return nil, invalid("an XRC domain with no file needs O_CREAT")
		}
		return c.newDomain()
	}
	var file unix.Stat_t
	if err := unix.Fstat(fd, &file); err != nil {
		return nil, fmt.Errorf("the file of an XRC domain: %w", err)
	}
	name := fmt.Sprintf("@xroce/xrcd/%d/%x/%x", c.Port().Index, file.Dev, file.Ino)
	if domain := c.domains.byName[name]; domain != nil {
		if flags&unix.O_EXCL != 0 {
			return nil, invalid("the XRC domain exists")
		}
		return domain, nil
	}
	claim, err := net.Listen("unix", name)
	if errors.Is(err, unix.EADDRINUSE) {
		return nil, unsupported("another context has the XRC domain of this file, and domains cannot be shared")
	}
	if err != nil {
		return nil, err
	}
	if flags&unix.O_CREAT == 0 {
		return nil, errors.Join(fmt.Errorf("the file has no XRC domain: %w", unix.EAGAIN), claim.Close())
	}
	domain, err := c.newDomain()
	if err != nil {
		return nil, errors.Join(err, claim.Close())
	}
	if c.domains.byName == nil {
		c.domains.byName = map[string]*xrcDomain{}
	}
	domain.claim, c.domains.byName[name] = claim, domain
	return domain, nil
}

func (s *sharedDomains) release(domain *xrcDomain) {
	if domain.claim != nil {
		delete(s.byName, domain.claim.Addr().String())
		_ = domain.claim.Close() // nothing was sent
	}
}

func (s *sharedDomains) releaseAll() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, domain := range s.byName {
		s.release(domain)
	}
}

//export coreOpenXRCD
func coreOpenXRCD(public *C.struct_ibv_context, attr *C.struct_ibv_xrcd_init_attr, out **C.struct_ibv_xrcd) C.int {
	if attr.comp_mask != xrcdFields {
		return code(invalid("an XRC domain needs a descriptor and flags"))
	}
	c := contextOf(public)
	c.domains.mu.Lock()
	defer c.domains.mu.Unlock()
	domain, err := c.domainFor(int(attr.fd), int(attr.oflags))
	if err != nil {
		return loudCode(err)
	}
	domain.users++
	*out = expose[C.struct_ibv_xrcd](public, domain)
	(*out).context = public
	return 0
}

//export coreCloseXRCD
func coreCloseXRCD(public *C.struct_ibv_xrcd) C.int {
	domain, shared := behind[xrcDomain](public), &contextOf(public.context).domains
	shared.mu.Lock()
	defer shared.mu.Unlock()
	if domain.users == 1 {
		if err := domain.Close(); err != nil {
			return code(err)
		}
		_ = domain.pd.Close() // it is as empty as the domain
		shared.release(domain)
	}
	domain.users--
	return destroyed(public, nil)
}
