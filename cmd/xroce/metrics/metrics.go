// Package metrics serves a device's counters to Prometheus. It reads them at
// each scrape, as a client of the agent's socket, so it costs nothing between.
package metrics

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.uber.org/zap"
	"golang.org/x/net/netutil"

	"github.com/xroce/xroce/internal/agent/client"
	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/verbs"
)

// Scrapers are not authenticated, and must not use up the agent's descriptors or time.
const (
	maxConnections = 64
	maxScrapes     = 4
	timeout        = 30 * time.Second
)

const retryDelay = 100 * time.Millisecond

// Serve serves /metrics for an interface of the process's network namespace at
// "host:port", until ctx ends. A bare port means that of localhost. If an agent is
// running there, it may be the one that holds the port, and Serve waits for it in
// the background: an upgrade must not fail for that.
func Serve(ctx context.Context, address, iface string, log *zap.Logger) error {
	link, err := client.FindInterface(iface)
	if err != nil {
		return err
	}
	hostPort := strings.TrimSuffix(strings.TrimSuffix(strings.TrimPrefix(address, "http://"), "/metrics"), "/")
	if _, err := strconv.Atoi(hostPort); err == nil {
		hostPort = "127.0.0.1:" + hostPort
	}
	listener, err := net.Listen("tcp", hostPort)
	if errors.Is(err, syscall.EADDRINUSE) && hasAgent(link.Name) {
		log.Warn("metrics wait for their port", zap.Error(err))
	} else if err != nil {
		return fmt.Errorf("cannot serve metrics (%w); give --metrics a free address such as 127.0.0.1:9479", err)
	}
	server := &http.Server{Handler: handler(link.Index), ReadTimeout: timeout, WriteTimeout: timeout}
	context.AfterFunc(ctx, func() { _ = server.Close() })
	go func() {
		for listener == nil {
			if time.Sleep(retryDelay); ctx.Err() != nil {
				return
			}
			listener, _ = net.Listen("tcp", hostPort)
		}
		log.Info("serving metrics", zap.Stringer("address", listener.Addr()))
		_ = server.Serve(netutil.LimitListener(listener, maxConnections)) // until Close
	}()
	return nil
}

func hasAgent(iface string) bool {
	names, _ := client.List()
	return slices.Contains(names, iface)
}

func handler(index int) http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector{index})
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{MaxRequestsInFlight: maxScrapes}))
	return mux
}

// collector holds the interface's index, which outlasts a change of name.
type collector struct{ index int }

// Describe sends nothing, since the counters' names come from the XDP program.
func (collector) Describe(chan<- *prometheus.Desc) {}

func (c collector) Collect(out chan<- prometheus.Metric) {
	snapshot, err := c.snapshot()
	if err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
		return
	}
	status := &snapshot.Status
	emit := func(kind prometheus.ValueType, name, help string, value float64, labels prometheus.Labels) {
		all := prometheus.Labels{"interface": strings.ToValidUTF8(status.Interface, "?")}
		maps.Copy(all, labels)
		out <- prometheus.MustNewConstMetric(prometheus.NewDesc("xroce_"+name, help, nil, all), kind, value)
	}

	for name, count := range snapshot.Counters {
		switch family, reason, _ := strings.Cut(name, "_"); family {
		case "drop":
			emit(prometheus.CounterValue, "drops_total", "Packets that XDP dropped.", float64(count), prometheus.Labels{"reason": reason})
		case "nak":
			emit(prometheus.CounterValue, "naks_sent_total", "Requests that XDP refused.", float64(count), prometheus.Labels{"reason": reason})
		default:
			emit(prometheus.CounterValue, name+"_total", "The counter "+name+" of xroce stats.", float64(count), nil)
		}
	}

	gauge := func(name, help string, value int, labels prometheus.Labels) {
		emit(prometheus.GaugeValue, name, help, float64(value), labels)
	}
	gauge("link_up", "Whether the interface has a carrier.", oneIf(status.Up), nil)
	gauge("xdp_native", "Whether XDP runs in the driver.", oneIf(status.Mode == "native"), nil)
	gauge("xdp_replies", "Whether XDP sends answers itself.", oneIf(status.XDPReplies), nil)
	gauge("contexts", "Open contexts.", len(status.Contexts), nil)
	memory := 0
	for _, context := range status.Contexts {
		memory += context.DeviceMemory
	}
	gauge("device_memory_bytes", "Device memory of all contexts.", memory, nil)
	inState := map[string]int{}
	for i := range snapshot.QPs {
		inState[snapshot.QPs[i].State]++
	}
	for state := verbs.Reset; state <= verbs.Error; state++ {
		gauge("qps", "Queue pairs.", inState[state.String()], prometheus.Labels{"state": state.String()})
	}
}

func (c collector) snapshot() (client.Snapshot, error) {
	link, err := net.InterfaceByIndex(c.index)
	if err != nil {
		return client.Snapshot{}, err
	}
	session, err := client.Dial(link.Name, protocol.AdminSession)
	if err != nil {
		return client.Snapshot{}, err
	}
	defer session.Close()
	return session.Snapshot()
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}
