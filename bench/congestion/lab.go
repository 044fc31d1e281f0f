package main

import (
	"errors"
	"io"
	"slices"
	"time"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/loader"
	"github.com/xroce/xroce/test/scenario"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/fabric"
	"github.com/xroce/xroce/verbs"
)

const (
	senders = 8
	hosts   = 1 + senders
)

// lab is a scenario.Network of real namespaces. One goroutine plays every host's
// application, which leaves a second core to the switch.
type lab struct {
	*testenv.Switch
	stations []scenario.Host
	origin   time.Time
	owned    []io.Closer
}

type station struct {
	lab    *lab
	host   *testenv.Host
	device *verbs.Device
}

func newLab() (*lab, error) {
	s, err := testenv.NewSwitch(testenv.SwitchConfig{Ports: make([]fabric.Port, hosts)}, testenv.Options{})
	if err != nil {
		return nil, err
	}
	l := &lab{Switch: s, origin: time.Now(), owned: []io.Closer{s}}
	for _, host := range s.Hosts {
		if err := errors.Join(l.attach(host), host.Do(func() error { return l.open(host) })); err != nil {
			return nil, errors.Join(err, l.close())
		}
	}
	return l, nil
}

func (l *lab) attach(host *testenv.Host) error {
	return host.Do(func() error {
		a, err := agent.Start(agent.Config{Interface: host.Interface, Mode: loader.Native})
		if err == nil {
			l.owned = append(l.owned, a)
		}
		return err
	})
}

func (l *lab) open(host *testenv.Host) error {
	device, err := verbs.Open(host.Interface, verbs.Options{})
	if err == nil {
		l.owned, l.stations = append(l.owned, device), append(l.stations, station{l, host, device})
	}
	return err
}

func (l *lab) close() (err error) {
	for _, object := range slices.Backward(l.owned) {
		err = errors.Join(err, object.Close())
	}
	return err
}

func (l *lab) Hosts() []scenario.Host { return l.stations }
func (l *lab) Now() time.Duration     { return time.Since(l.origin) }

func (l *lab) Run(d time.Duration, step func()) {
	for end := l.Now() + d; l.Now() < end; {
		step()
		for _, s := range l.stations {
			s.Device().Progress()
		}
	}
}

func (s station) Device() *verbs.Device           { return s.device }
func (s station) PortStats() fabric.Stats         { return s.lab.PortStats(s.host) }
func (s station) SampleQueue(every time.Duration) { s.lab.SampleQueue(s.host, every) }
func (s station) QueueSamples() []int             { return s.lab.QueueSamples(s.host) }

func (s station) SetPort(port fabric.Port) {
	if err := s.lab.SetPort(s.host, port); err != nil {
		panic(err) // The scenarios' links are constants.
	}
}
