package mad_test

import (
	"testing"

	"github.com/xroce/xroce/internal/roce/mad"
)

func TestOnlyXroceAnswersAGreeting(t *testing.T) {
	ask, answer := mad.Greeting{Transaction: 7}, mad.Greeting{Transaction: 7, Answers: true}
	for _, want := range []mad.Greeting{ask, answer} {
		sent := want.Encode()
		if got, ok := mad.ParseGreeting(sent[:]); !ok || got != want {
			t.Errorf("got %+v, %t, want %+v", got, ok, want)
		}
		if _, err := mad.Parse(sent[:]); err == nil {
			t.Error("it passes for the connection manager's")
		}
	}
	// Another device sends the Get back as a response, with or without a status.
	for _, status := range []byte{0x0c, 0} {
		echo := ask.Encode()
		echo[3], echo[5] = 0x81, status
		if got, ok := mad.ParseGreeting(echo[:]); !ok || !got.Refuses || got.Transaction != ask.Transaction {
			t.Errorf("status %#x gives %+v, %t", status, got, ok)
		}
	}
	other := ask.Encode()
	other[39]++
	if _, ok := mad.ParseGreeting(other[:]); ok {
		t.Error("another vendor's Get passes for a greeting")
	}
}
