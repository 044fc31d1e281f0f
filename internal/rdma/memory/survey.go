package memory

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"
)

// survey serves where userfault cannot: for files, and under seccomp. It looks in
// /proc/self/maps. A file's mapping is known by its fileID. An anonymous one has none,
// so it is tagged with MADV_RANDOM, which means nothing for memory that is resident.
type survey struct {
	// mu guards the rest.
	mu          sync.Mutex
	maps, smaps mappingTable
	activity    activity
	files       map[fileID]*mappedFile
	// anonymous and found are scratch space for update.
	anonymous, found []extent
}

type mappedFile struct {
	pages extent
	// pin is a second mapping of one page, or 0. It keeps the inode's number from
	// going to a later file.
	pin uintptr
}

// surveySplits keeps the table of mappings short.
const surveySplits = 128

func openSurvey() (_ *survey, err error) {
	s := &survey{files: map[fileID]*mappedFile{}}
	if s.maps.file, err = os.Open("/proc/self/maps"); err == nil {
		s.smaps.file, err = os.Open("/proc/self/smaps")
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("without userfaultfd, following this memory takes /proc: %w", err), s.maps.file.Close())
	}
	s.activity.open()
	return s, nil
}

func (s *survey) tag(pages extent) (tagged extent, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.maps.read(); err != nil {
		return pages, err
	}
	tagged = pages
	for m := range s.maps.all {
		part := m.intersect(pages)
		if part.size() == 0 {
			continue
		}
		if !m.anonymous() {
			s.addFile(m)
			continue
		}
		// Only a tag on two pages or more can be found quickly.
		if part.size() == pageSize {
			part = m.intersect(extent{part.start - pageSize, part.end + pageSize})
			tagged = extent{min(tagged.start, part.start), max(tagged.end, part.end)}
		}
		if err := part.call(unix.SYS_MADVISE, unix.MADV_RANDOM); err != nil {
			return pages, fmt.Errorf("mark the mapping: %w", err)
		}
	}
	return tagged, nil
}

func (s *survey) addFile(m mapping) {
	f := s.files[m.file]
	if f == nil {
		f = &mappedFile{pages: m.extent}
		s.files[m.file] = f
	}
	f.pages = extent{min(f.pages.start, m.start), max(f.pages.end, m.end)}
	if f.pin == 0 && m.shared {
		// An old size of 0 duplicates a shared mapping. Those of devices and huge pages refuse, and need no pin.
		if pin, _, errno := unix.Syscall6(unix.SYS_MREMAP, m.start, 0, pageSize, unix.MREMAP_MAYMOVE, 0, 0); errno == 0 {
			f.pin = pin
		}
	}
}

func (s *survey) untag(pages extent) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, f := range s.files {
		if f.pages.contains(pages) {
			return
		}
	}
	_ = pages.call(unix.SYS_MADVISE, unix.MADV_NORMAL) // they may have gone
}

func (s *survey) release(covered *coverage) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for id, f := range s.files {
		if covered.overlaps(f.pages) {
			continue
		}
		if f.pin != 0 {
			_ = extent{f.pin, f.pin + pageSize}.call(unix.SYS_MUNMAP, 0) // it is ours
		}
		delete(s.files, id)
	}
}

func (s *survey) current(want extent) extent {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.activity.unchanged(want)
}

func (s *survey) update(covered *coverage, lose func(extent)) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	before := s.activity.count()
	if s.maps.read() != nil {
		return false
	}
	s.anonymous, s.found = s.anonymous[:0], s.found[:0]
	for m := range s.maps.all {
		switch {
		case !covered.overlaps(m.extent):
		case m.anonymous():
			s.anonymous = append(s.anonymous, m.extent)
		case s.files[m.file] != nil:
			s.found = append(s.found, m.extent)
		}
	}
	if s.findTags() != nil {
		return false
	}
	slices.SortFunc(s.found, extent.compare)
	var gap extent
	for _, e := range s.found {
		gap.end = e.start
		lose(gap)
		gap.start = e.end
	}
	lose(extent{gap.start, everything.end})
	s.activity.surveyed = before
	return true
}

// findTags adds to found those of the anonymous mappings that have the tag.
//
// smaps shows it, but takes 10 ms for each GiB that is resident. So where it can, this
// tags each mapping's first page again, which splits only one that lacked the tag.
func (s *survey) findTags() error {
	if len(s.anonymous) == 0 {
		return nil
	}
	if slices.ContainsFunc(s.anonymous, func(e extent) bool { return e.size() == pageSize }) {
		return s.readTags()
	}
	for _, e := range s.anonymous {
		_ = e.firstPage().call(unix.SYS_MADVISE, unix.MADV_RANDOM) // it may have gone
	}
	if err := s.maps.read(); err != nil {
		return err
	}
	found, unchanged := len(s.found), 0
	for m := range s.maps.all {
		if i, ok := slices.BinarySearchFunc(s.anonymous, m.extent, extent.compare); ok && m.extent == s.anonymous[i] && m.anonymous() {
			s.found = append(s.found, m.extent)
			unchanged++
		} else if i > 0 && m.start == s.anonymous[i-1].firstPage().end {
			_ = s.anonymous[i-1].firstPage().call(unix.SYS_MADVISE, unix.MADV_NORMAL)
		}
	}
	if unchanged == len(s.anonymous) {
		return nil
	}
	// Some mapping lacks the tag, or another thread has just changed one.
	s.found = s.found[:found]
	return s.readTags()
}

func (s *survey) readTags() error {
	if err := s.smaps.read(); err != nil {
		return err
	}
	for m := range s.smaps.all {
		if m.random && m.anonymous() {
			s.found = append(s.found, m.extent)
		}
	}
	return nil
}
