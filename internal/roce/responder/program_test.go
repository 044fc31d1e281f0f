package responder_test

import (
	"bytes"
	"os"
	"testing"

	"github.com/xroce/xroce/bpf"
	"github.com/xroce/xroce/internal/bpfvm/translate"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func TestTranslationIsCurrent(t *testing.T) {
	if !bytes.Equal(must(translate.Source(must(bpf.LoadXDP()), "responder")), must(os.ReadFile("program.go"))) {
		t.Error("program.go is not the translation of the program in bpf/; run 'make generate'")
	}
}
