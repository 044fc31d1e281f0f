// Package install_test uses xroce from outside its checkout.
package install_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

const module = "github.com/xroce/xroce"

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func checkout(t *testing.T) string {
	t.Helper()
	root, err := filepath.Abs("../..")
	check(t, err)
	return root
}

// A shell runs programs in a directory, with additions to the environment.
type shell struct {
	t   *testing.T
	dir string
	env []string
}

func (s shell) run(program string, args ...string) string {
	s.t.Helper()
	var problems strings.Builder
	cmd := exec.CommandContext(s.t.Context(), program, args...)
	cmd.Dir, cmd.Env, cmd.Stderr = s.dir, append(os.Environ(), s.env...), &problems
	out, err := cmd.Output()
	if err != nil {
		s.t.Fatalf("%s %s: %v\n%s%s", program, strings.Join(args, " "), err, out, &problems)
	}
	return strings.TrimSpace(string(out))
}

func TestAnotherModuleNeedsNoCgo(t *testing.T) {
	root := checkout(t)
	user := shell{t, t.TempDir(), []string{"CGO_ENABLED=0", "CC=/bin/false", "GOWORK=off"}}
	check(t, os.CopyFS(user.dir, os.DirFS("testdata/user")))
	user.run("cp", filepath.Join(root, "go.sum"), ".")
	user.run("go", "mod", "init", "example.com/user")
	user.run("go", "mod", "edit", "-require="+module+"@v0.0.0", "-replace="+module+"="+root)
	if out := user.run("go", "test", "-mod=mod", "-count=1", "-v", "."); !strings.Contains(out, "--- PASS: TestWrite") {
		t.Error(out)
	}
}
