//go:build full

package install_test

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
)

func want(t *testing.T, text string, patterns ...string) {
	t.Helper()
	for _, pattern := range patterns {
		if !regexp.MustCompile("(?m)" + pattern).MatchString(text) {
			t.Errorf("nothing matches %q in\n%s", pattern, text)
		}
	}
}

func TestGoInstallFromGit(t *testing.T) {
	dir := t.TempDir()
	repository := filepath.Join(dir, "xroce.git")
	git := shell{t, checkout(t), []string{"GIT_DIR=" + repository, "GIT_WORK_TREE=.", "GIT_CONFIG_GLOBAL=/dev/null"}}
	git.run("git", "init")
	git.run("git", "add", "--all")
	git.run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "The work tree")
	git.run("git", "tag", "v0.0.1")

	// A module cache of its own, filled from the usual one, keeps that version out of it.
	proxy := "file://" + git.run("go", "env", "GOMODCACHE") + "/cache/download," + git.run("go", "env", "GOPROXY")
	user := shell{t, dir, []string{
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GIT_ALLOW_PROTOCOL=file", "GOPRIVATE=" + module, "GONOPROXY=" + module, "GOPROXY=" + proxy, "GOSUMDB=off",
		"GOMODCACHE=" + dir + "/modules", "GOBIN=" + dir + "/bin", "GOFLAGS=-modcacherw -trimpath", "CGO_ENABLED=0",
	}}
	user.run("go", "install", module+"/cmd/xroce@v0.0.1")
	want(t, user.run(dir+"/bin/xroce", "demo"), `WRITE`)
}

func TestPackage(t *testing.T) {
	dist, root := t.TempDir(), t.TempDir()
	shell{t, checkout(t), nil}.run("make", "package", "DIST="+dist, "VERSION=1.2.3")
	user := shell{t, root, nil}
	deb := filepath.Join(dist, "xroce_1.2.3_"+user.run("dpkg", "--print-architecture")+".deb")
	want(t, user.run("dpkg-deb", "--field", deb), `^Package: xroce$`, `^Depends: libc6 \(>= 2\.\d+\)$`)
	for line := range strings.Lines(user.run("dpkg-deb", "--contents", deb)) {
		want(t, line, `^([-d]rw.r-.r-.|l.{9}) root/root `)
		if strings.Contains(line, ".so") {
			want(t, line, ` \./usr/lib/xroce/lib[^/]*$`)
		}
	}
	user.run("dpkg-deb", "--extract", deb, root)
	xroce := root + "/usr/bin/xroce"

	want(t, user.run(xroce, "demo"), `WRITE`)
	want(t, user.run("zcat", "usr/share/man/man1/xroce.1.gz"), `^\.TH xroce 1`, `^\.SH capture`, `--foreground`)
	want(t, user.run("bash", "-c", "source usr/share/bash-completion/completions/xroce && complete -p xroce"), `_xroce`)

	// The unit's own commands run here as systemd would run them.
	unit, err := os.ReadFile(root + "/usr/lib/systemd/system/xroce@.service")
	check(t, err)
	setting := func(name string) string {
		line := regexp.MustCompile("(?m)^" + name + "=(.*)$").FindSubmatch(unit)[1]
		return "exec " + strings.NewReplacer("/usr/bin/xroce", xroce, "%i", "xr0", "$$", "$").Replace(string(line))
	}
	host := testenv.StartPair(t, testenv.Options{}).A
	service := xrocetest.Start(t, host.Namespace, "env", "XROCE_FLAGS=--group 4242", "sh", "-c", setting("ExecStart"))
	xrocetest.Run(t, host.Namespace, "env", fmt.Sprint("MAINPID=", service.Pid), "sh", "-c", setting("ExecStartPost"))
	want(t, xrocetest.Run(t, host.Namespace, xroce, "status"), `group 4242`)
	want(t, xrocetest.Run(t, host.Namespace, xroce, "run", "--", "ibv_devices"), `xroce_xr0`)
	want(t, xrocetest.Run(t, host.Namespace, xroce, "run", "--", "printenv", "LD_PRELOAD"), regexp.QuoteMeta(root+"/usr/lib/xroce/"))
	check(t, service.Signal(syscall.SIGTERM))
	check(t, service.Wait())
}
