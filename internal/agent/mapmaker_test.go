package agent

import (
	"os"
	"testing"
)

func TestMapMakerGoesOnWhenItsJoinIsRefused(t *testing.T) {
	t.Parallel()
	readOnly, err := os.Open(os.DevNull)
	if err != nil {
		t.Fatal(err)
	}
	defer readOnly.Close()
	var refusal error
	if _, err := makeMapsIn(t.Context(), readOnly, nil, func(err error) { refusal = err }); err != nil || refusal == nil {
		t.Errorf("got the error %v and the warning %v; want only a warning", err, refusal)
	}
}
