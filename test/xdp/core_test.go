package xdp_test

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/xroce/xroce/test/rig"
)

func TestTheRulesKnowNoHook(t *testing.T) {
	hook := regexp.MustCompile(`xdp_md|__sk_buff|bpf_(xdp|skb)_\w+|\b(XDP|TC_ACT)_\w+|#include "\.\.`)
	files := rig.Must(filepath.Glob("../../bpf/core/*"))
	if len(files) == 0 {
		t.Fatal("bpf/core is empty")
	}
	for _, file := range files {
		if found := hook.Find(rig.Must(os.ReadFile(file))); found != nil {
			t.Errorf("%s has %s", file, found)
		}
	}
}
