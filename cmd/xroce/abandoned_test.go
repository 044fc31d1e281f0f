package main

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"golang.org/x/sys/unix"
)

func TestNameHoldsANamespaceWithNoProcess(t *testing.T) {
	t.Parallel()
	name := fmt.Sprint("xroce-empty-", os.Getpid())
	check(t, exec.CommandContext(t.Context(), "ip", "netns", "add", name).Run())
	t.Cleanup(func() { check(t, exec.Command("ip", "netns", "delete", name).Run()) })
	var stat unix.Stat_t
	check(t, unix.Stat("/run/netns/"+name, &stat))
	if watch := (namespaceWatch{inode: stat.Ino}); !watch.search() {
		t.Error("the namespace's mount was not found")
	}
}
