// Command gohost uses libibverbs through cgo, so its process has two Go runtimes.
package main

// #cgo LDFLAGS: -libverbs
// #include <infiniband/verbs.h>
import "C"

import (
	"log"
	"runtime"
)

func main() {
	context := C.ibv_open_device(*C.ibv_get_device_list(nil))
	// Only this runtime's own SIGURG can stop the loop for a collection.
	spinning := make(chan struct{})
	go func() {
		close(spinning)
		for {
		}
	}()
	<-spinning
	for range 20 {
		if pd := C.ibv_alloc_pd(context); pd == nil || C.ibv_dealloc_pd(pd) != 0 {
			log.Fatal("cannot make a PD")
		}
		runtime.GC()
	}
}
