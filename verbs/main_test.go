package verbs_test

import (
	"testing"

	"github.com/xroce/xroce/internal/agent"
	"github.com/xroce/xroce/testenv"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// Examples run on this goroutine, so they find the device of its namespace.
func TestMain(m *testing.M) {
	pair := must(testenv.NewPair(testenv.Options{}))
	defer pair.Close()
	check(pair.A.Do(func() error {
		a := must(agent.Start(agent.Config{Interface: pair.A.Interface}))
		m.Run()
		return a.Close()
	}))
}
