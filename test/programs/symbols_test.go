package programs

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

func output(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
	return string(out)
}

var versionedSymbol = regexp.MustCompile(`(?m)^(\w+)@@(\S+)$`)

// requireImports links a program that imports each symbol of a listing under its
// version, against a library that only has them, and then loads it with xroce's.
func requireImports(t *testing.T, listing string) {
	var library, program, script strings.Builder
	versions := map[string]string{}
	for _, match := range versionedSymbol.FindAllStringSubmatch(listing, -1) {
		fmt.Fprintf(&library, "void %s(void) {}\n", match[1])
		fmt.Fprintf(&program, "void %s(void); void *use_%[1]s = %[1]s;\n", match[1])
		versions[match[2]] += match[1] + ";"
	}
	if len(versions) == 0 {
		t.Fatalf("there are no versioned symbols in:\n%s", listing)
	}
	for version, names := range versions {
		fmt.Fprintf(&script, "%s {%s};\n", version, names)
	}
	t.Chdir(t.TempDir())
	for name, text := range map[string]string{
		"library.c": library.String(), "map": script.String(), "program.c": program.String() + "int main(void) {}\n",
	} {
		if err := os.WriteFile(name, []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	output(t, "cc", "-shared", "-fPIC", "-Wl,-soname,libibverbs.so.1,--version-script,map", "-o", "theirs.so", "library.c")
	output(t, "cc", "-Wl,-z,now", "-o", "program", "program.c", "theirs.so")
	if said := output(t, "env", "LD_LIBRARY_PATH="+filepath.Join(prefix, "lib/xroce"), "./program"); said != "" {
		t.Error(said)
	}
}

func exportsOf(t *testing.T, library string) string {
	return output(t, "nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
}

func TestSymbols(t *testing.T) {
	t.Run("installed", func(t *testing.T) {
		var listing string
		for _, name := range []string{"libibverbs.so", "librdmacm.so"} {
			path := strings.TrimSpace(output(t, "cc", "-print-file-name="+name))
			listing += exportsOf(t, path)
		}
		requireImports(t, listing)
	})
	latest, err := os.ReadFile("testdata/symbols-65")
	if err != nil {
		t.Fatal(err)
	}
	// No release since 44 has dropped a symbol, but these renamed the private ones, as a later one may.
	for _, abi := range []string{"57", "59", "64", "65", "70"} {
		t.Run("private ABI "+abi, func(t *testing.T) { requireImports(t, strings.ReplaceAll(string(latest), "_65", "_"+abi)) })
	}
}

func TestOldCLibrary(t *testing.T) {
	const ubuntu2204 = 35
	for _, name := range []string{"libibverbs.so.1", "libxroce-core.so"} {
		imports := output(t, "nm", "--dynamic", "--undefined-only", "--format=just-symbols", filepath.Join(prefix, "lib/xroce", name))
		matches := regexp.MustCompile(`\w+@GLIBC_2\.(\d+)`).FindAllStringSubmatch(imports, -1)
		if len(matches) == 0 {
			t.Errorf("%s imports nothing from glibc:\n%s", name, imports)
		}
		for _, match := range matches {
			if minor, _ := strconv.Atoi(match[1]); minor > ubuntu2204 {
				t.Errorf("%s needs %s", name, match[0])
			}
		}
	}
}
