package describe_test

import (
	"encoding/json"
	"math/rand/v2"
	"testing"
	"unsafe"

	"github.com/xroce/xroce/internal/agent/describe"
	"github.com/xroce/xroce/maps"
	"github.com/xroce/xroce/verbs"
)

func bytesOf[T maps.QP | maps.Key](records []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(&records[0])), len(records)*int(unsafe.Sizeof(records[0])))
}

// TestGarbage plays an application that has scribbled over all its records.
func TestGarbage(t *testing.T) {
	const replyLimit = 16 << 20 // of a client of the agent
	state := &maps.State{Slot: 1, QPs: make([]maps.QP, maps.MaxQPs), Keys: make([]maps.Key, maps.MaxKeys)}
	_, _ = rand.NewChaCha8([32]byte{}).Read(bytesOf(state.QPs))
	for i := range state.QPs {
		state.QPs[i].Report.Exists = 1
		if i%2 == 0 {
			state.QPs[i].Report.State = uint8(verbs.Error)
		}
	}
	keys := bytesOf(state.Keys)
	for i := range keys {
		keys[i] = 0xff // the longest that a record can print
	}

	context := describe.Context{State: state, ShowKeys: true}
	qps, mrs := context.ListQPs(), context.ListMRs()
	qpText, qpErr := json.Marshal(qps)
	mrText, mrErr := json.Marshal(mrs)
	if len(qps) != maps.MaxQPs || len(mrs) != maps.MaxKeys || qpErr != nil || mrErr != nil || max(len(qpText), len(mrText)) > replyLimit-100 {
		t.Errorf("%d QPs in %d bytes (%v), and %d MRs in %d bytes (%v)", len(qps), len(qpText), qpErr, len(mrs), len(mrText), mrErr)
	}
}
