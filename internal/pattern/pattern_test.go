package pattern

import (
	"bytes"
	"fmt"
	"strings"
	"testing"
)

func message(seed Seed, size int) []byte {
	b := make([]byte, size)
	seed.Fill(b)
	return b
}

func TestEveryWrongByteIsNamed(t *testing.T) {
	for size := range 40 {
		b := message(7, size)
		if err := Seed(7).Check(b); err != nil {
			t.Fatalf("size %d: %v", size, err)
		}
		for i := range b {
			b[i] ^= 0x10
			if err := Seed(7).Check(b); err == nil || !strings.HasPrefix(err.Error(), fmt.Sprintf("byte %d ", i)) {
				t.Fatalf("size %d, byte %d changed: %v", size, i, err)
			}
			b[i] ^= 0x10
		}
	}
}

func TestNoByteIsZero(t *testing.T) {
	if i := bytes.IndexByte(message(0, 1<<20), 0); i >= 0 {
		t.Errorf("byte %d is zero", i)
	}
}

func TestStaleAndShiftedDataFail(t *testing.T) {
	if Seed(2).Check(message(1, 8)) == nil {
		t.Error("another message passed")
	}
	if Seed(1).Check(message(1, 2048)[1024:]) == nil {
		t.Error("a misplaced packet passed")
	}
}

func TestPartialMessage(t *testing.T) {
	b := message(3, 100)
	clear(b[40:])
	if Seed(3).Check(b) == nil {
		t.Error("Check passed half a message")
	}
	if err := Seed(3).CheckPart(b); err != nil {
		t.Errorf("CheckPart: %v", err)
	}
	if Seed(4).CheckPart(b) == nil {
		t.Error("CheckPart passed half of another message")
	}
}
