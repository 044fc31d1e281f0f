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
	owner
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
	l := &lab{Switch: s, origin: time.Now(), owner: owner{s}}
	for _, host := range s.Hosts {
		started, err := l.start(host, loader.Native)
		if err != nil {
			return nil, errors.Join(err, l.close())
		}
		l.stations = append(l.stations, started)
	}
	return l, nil
}

// start attaches to a host and opens its device.
func (l *lab) start(host *testenv.Host, mode loader.Mode) (scenario.Host, error) {
	s := station{lab: l, host: host}
	if err := l.attach(host, agent.Config{Mode: mode}); err != nil {
		return s, err
	}
	err := host.Do(func() (err error) {
		if s.device, err = verbs.Open(host.Interface, verbs.Options{}); err == nil {
			l.owner = append(l.owner, s.device)
		}
		return err
	})
	return s, err
}

// An owner closes what it has, newest first.
type owner []io.Closer

func (o *owner) attach(host *testenv.Host, config agent.Config) error {
	config.Interface = host.Interface
	return host.Do(func() error {
		a, err := agent.Start(config)
		if err == nil {
			*o = append(*o, a)
		}
		return err
	})
}

func (o *owner) close() (err error) {
	for _, object := range slices.Backward(*o) {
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
