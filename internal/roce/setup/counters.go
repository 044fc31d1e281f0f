package setup

import (
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/maps"
)

// The two records of counters, as the vectors that they are.
type (
	// ResponderCounts are those of one CPU.
	ResponderCounts [unsafe.Sizeof(bpf.XDPCounters{}) / 8]uint64
	// LibraryCounts are those of any number of contexts.
	LibraryCounts [unsafe.Sizeof(maps.Counters{}) / 8]uint64
)

// Add adds a context's counters.
func (sum *LibraryCounts) Add(counters *maps.Counters) {
	for i, count := range (*LibraryCounts)(unsafe.Pointer(counters)) {
		sum[i] += count
	}
}

// Add adds what a context's own responder has counted.
func (sum *ResponderCounts) Add(counters *maps.ResponderCounters) {
	for i, count := range (*ResponderCounts)(unsafe.Pointer(counters)) {
		sum[i] += count
	}
}

// NameCounters returns the totals, by the names of the fields in bpf/core/counters.h.
func NameCounters(specs *bpf.XDPMapSpecs, perCPU []ResponderCounts, library *LibraryCounts) map[string]uint64 {
	counters := map[string]uint64{}
	addByName(counters, specs.XrEnded, library[:])
	for i := range perCPU {
		addByName(counters, specs.XrCounters, perCPU[i][:])
	}
	return counters
}

func addByName(counters map[string]uint64, spec *ebpf.MapSpec, counts []uint64) {
	record, _ := btf.As[*btf.Struct](spec.Value)
	for i, field := range record.Members {
		counters[field.Name] += counts[i]
	}
}

// SharedSpec is Spec for callers that change nothing. The first call takes some megabytes.
var SharedSpec = sync.OnceValues(Spec)

// MapSpecs returns those of the program, which nobody may change.
var MapSpecs = sync.OnceValues(func() (*bpf.XDPMapSpecs, error) {
	spec, err := SharedSpec()
	if err != nil {
		return nil, err
	}
	specs := new(bpf.XDPMapSpecs)
	return specs, spec.Assign(specs)
})
