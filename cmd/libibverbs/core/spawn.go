package main

// #include <stdlib.h>
// int run_unseen(const char *path, char **args, int report);
import "C"

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/xroce/xroce/internal/agent/ondemand"
)

func init() { ondemand.Run = runUnseen }

func runUnseen(path string, args []string, report *os.File) error {
	var texts []*C.char
	for _, text := range append([]string{path}, args...) {
		texts = append(texts, C.CString(text))
		defer C.free(unsafe.Pointer(texts[len(texts)-1]))
	}
	texts = append(texts, nil)
	if errno := C.run_unseen(texts[0], &texts[1], C.int(report.Fd())); errno != 0 {
		return unix.Errno(errno)
	}
	return nil
}
