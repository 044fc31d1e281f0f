package translate_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"

	"github.com/xroce/xroce/internal/bpfvm/translate"
	"github.com/xroce/xroce/internal/bpfvm/translate/testdata/samples"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// goOnSamples runs a go command on testdata/samples, as if that also had a file with
// the samples' translation.
func goOnSamples(t *testing.T, arch, file, pkg string, args ...string) string {
	t.Helper()
	spec := samples.Spec()
	source := append(must(translate.Source(spec, pkg)), "var programs = map[string]vm.Func{\n"...)
	for name := range spec.Programs {
		source = fmt.Appendf(source, "%q: bpf_%[1]s,\n", name)
	}
	dir := t.TempDir()
	translation, overlay := filepath.Join(dir, file), filepath.Join(dir, "overlay.json")
	replace := map[string]string{must(filepath.Abs("testdata/samples/" + file)): translation}
	for path, contents := range map[string][]byte{
		translation: append(source, "}\n"...),
		overlay:     must(json.Marshal(map[string]map[string]string{"Replace": replace})),
	} {
		if err := os.WriteFile(path, contents, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	command := exec.CommandContext(t.Context(), "go", append(args, "-overlay", overlay, "./testdata/samples")...)
	command.Env = append(os.Environ(), "GOARCH="+arch)
	output, err := command.CombinedOutput()
	if err != nil {
		t.Fatalf("go %s: %v\n%s", args[0], err, output)
	}
	return string(output)
}

func TestSamplesDoWhatTheyDoInTheKernel(t *testing.T) {
	output := goOnSamples(t, runtime.GOARCH, "translation_test.go", "samples_test", "test", "-count=1", "-vet=off", "-v")
	if !strings.Contains(output, "--- PASS: TestSamples") {
		t.Fatal(output)
	}
}

func TestTheCompilerKeepsEveryAccessInOrder(t *testing.T) { checkOrder(t, runtime.GOARCH) }

// checkOrder reads the machine code, since no run can be relied on to show a reordering.
func checkOrder(t *testing.T, arch string) {
	listing := goOnSamples(t, arch, "translation.go", "samples", "build", "-gcflags=-S")
	_, code, _ := strings.Cut(listing, "samples.bpf_ordered STEXT")
	code, _, _ = strings.Cut(code, " STEXT")

	var got []int
	for _, match := range regexp.MustCompile(`[\t ](4\d\d)\([A-Z]|CALL\t\S+\.Acquire`).FindAllStringSubmatch(code, -1) {
		offset, _ := strconv.Atoi(match[1]) // 0 for the barrier
		got = append(got, offset)
	}
	want := samples.OrderedOffsets
	if arch == "amd64" {
		want = slices.DeleteFunc(slices.Clone(want), func(offset int) bool { return offset == 0 })
	}
	if !slices.Equal(got, want) {
		t.Errorf("the accesses are at %v, want %v, in\n%s", got, want, code)
	}
}

func TestWhatCannotBeTranslatedIsRefused(t *testing.T) {
	arenaCast := asm.Mov.Reg(asm.R0, asm.R1)
	arenaCast.Offset = 1
	for want, ins := range map[string]asm.Instruction{
		"needs a method Redirect": asm.FnRedirect.Call(),
		"kfunc":                   {OpCode: asm.Call.Op(asm.ImmSource), Src: asm.PseudoKfuncCall},
		`lacks the function "f"`:  asm.Call.Label("f"),
		"(LdAbsW":                 asm.LoadAbs(0, asm.Word),
		"(MovReg":                 arenaCast,
		"(LdImmDW":                asm.LoadImm(asm.R0, 0, asm.DWord).WithReference("kernel_symbol"),
	} {
		spec := &ebpf.CollectionSpec{Programs: map[string]*ebpf.ProgramSpec{
			"bad": {Type: ebpf.XDP, Instructions: asm.Instructions{ins, asm.Return()}},
		}}
		if _, err := translate.Source(spec, "p"); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%v: got %v, want an error with %q", ins, err, want)
		}
	}
}
