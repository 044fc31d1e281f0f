package xrocetest

import (
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"golang.org/x/sys/unix"
)

// Binary returns the path of the xroce command: $XROCE_BINARY, or else a build
// of this checkout that all tests share.
func Binary(tb testing.TB) string {
	tb.Helper()
	path, err := BuildBinary()
	if err != nil {
		tb.Fatalf("build xroce: %v", err)
	}
	return path
}

// BuildBinary is Binary for a TestMain.
var BuildBinary = sync.OnceValues(func() (string, error) {
	if path := os.Getenv("XROCE_BINARY"); path != "" {
		return path, nil
	}
	root, err := goCommand("list", "-m", "-f", "{{.Dir}}")
	if err != nil {
		return "", err
	}
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	dir := filepath.Join(cache, "xroce", fmt.Sprintf("test-%.6x", sha256.Sum256([]byte(root))))
	if err := os.MkdirAll(dir, 0o755); err != nil {
		return "", err
	}
	// Packages are tested at once. Those that come second find the file up to date.
	lock, err := os.Open(dir)
	if err != nil {
		return "", err
	}
	defer lock.Close()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err != nil {
		return "", err
	}
	path := filepath.Join(dir, "xroce")
	_, err = goCommand("build", "-buildvcs=false", "-o", path, filepath.Join(root, "cmd", "xroce"))
	return path, err
})

func goCommand(args ...string) (string, error) {
	var problems strings.Builder
	cmd := exec.Command("go", args...)
	cmd.Stderr = &problems
	out, err := cmd.Output()
	if err != nil {
		return "", fmt.Errorf("go %s: %w\n%s", args[0], err, &problems)
	}
	return strings.TrimSpace(string(out)), nil
}
