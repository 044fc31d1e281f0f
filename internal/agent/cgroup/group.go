package cgroup

import (
	"fmt"
	"math"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const controller = "memory"

// A version names the files of the memory controller.
type version struct {
	filesystem string
	magic      int64
	limits     []limitFiles
	// The fields of memory.stat that the kernel can reclaim, and the part of them
	// that it cannot until it has been written.
	cache, dirty []string
	// kernelUsage, if not empty, is an exact count of kernel memory, and anonymous
	// is the fields of memory.stat that are neither that nor cache.
	kernelUsage string
	anonymous   []string
}

type limitFiles struct{ limit, usage string }

var v1 = version{
	filesystem: "cgroup",
	magic:      unix.CGROUP_SUPER_MAGIC,
	limits: []limitFiles{
		{"memory.limit_in_bytes", "memory.usage_in_bytes"},
		{"memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes"},
	},
	cache: []string{"total_active_file", "total_inactive_file"},
	dirty: []string{"total_dirty", "total_writeback"},

	kernelUsage: "memory.kmem.usage_in_bytes",
	anonymous:   []string{"total_active_anon", "total_inactive_anon"},
}

var v2 = version{
	filesystem: "cgroup2",
	magic:      unix.CGROUP2_SUPER_MAGIC,
	// Memory that cannot be reclaimed would keep a cgroup throttled above memory.high for ever.
	limits: []limitFiles{{"memory.max", "memory.current"}, {"memory.high", "memory.current"}},
	cache:  []string{"active_file", "inactive_file", "slab_reclaimable"},
	dirty:  []string{"file_dirty", "file_writeback"},
}

// A Group is one cgroup.
type Group struct {
	hierarchy *Hierarchy
	name      string
}

func (g Group) String() string { return g.name }

// Path returns where one of the group's files is, while its Hierarchy is open.
func (g Group) Path(file string) string {
	h := g.hierarchy
	return path.Join(fmt.Sprint("/proc/self/fd/", h.mount.Fd()), strings.TrimPrefix(g.name, h.root), file)
}

// number fails for "max", and for a controller that is not enabled here.
func (g Group) number(file string) (int, error) {
	text, err := os.ReadFile(g.Path(file))
	if err != nil {
		return 0, err
	}
	return strconv.Atoi(strings.TrimSpace(string(text)))
}

// A limit is one bound on a group and all beneath it.
type limit struct {
	group Group
	bytes int
	usage string
}

// limits returns those of the group and of its ancestors.
func (g Group) limits() (limits []limit) {
	const none = math.MaxInt64 / 2 // v1 shows the largest multiple of a page
	for {
		for _, files := range g.hierarchy.version.limits {
			if bytes, err := g.number(files.limit); err == nil && bytes < none {
				limits = append(limits, limit{group: g, bytes: bytes, usage: files.usage})
			}
		}
		if g.name == g.hierarchy.root {
			return limits
		}
		g.name = path.Dir(g.name)
	}
}

// room returns how much more fits. It looks at the cache only if want does not fit beside that.
func (l limit) room(want int) (int, error) {
	usage, err := l.group.number(l.usage)
	if err != nil || want <= l.bytes-usage {
		return l.bytes - usage, err
	}
	cache, err := l.group.reclaimable(usage)
	return l.bytes - usage + cache, err
}

func (g Group) reclaimable(usage int) (int, error) {
	text, err := os.ReadFile(g.Path("memory.stat"))
	if err != nil {
		return 0, err
	}
	v := g.hierarchy.version
	var cache, dirty, anonymous int
	for line := range strings.Lines(string(text)) {
		field, value, _ := strings.Cut(strings.TrimSpace(line), " ")
		bytes, _ := strconv.Atoi(value) // the fields that matter are numbers
		switch {
		case slices.Contains(v.cache, field):
			cache += bytes
		case slices.Contains(v.dirty, field):
			dirty += bytes
		case slices.Contains(v.anonymous, field):
			anonymous += bytes
		}
	}
	// memory.stat can be two seconds old, and show cache that maps have since displaced.
	if v.kernelUsage != "" {
		if kernel, err := g.number(v.kernelUsage); err == nil {
			cache = min(cache, usage-kernel-anonymous)
		}
	}
	return max(cache-dirty, 0), nil
}
