package agent

import (
	"errors"
	"os"

	"github.com/cilium/ebpf"

	"github.com/xroce/xroce/loader"
)

// Supervision is what an agent knows of a process that restarts it. The zero value
// stands for none.
type Supervision struct {
	// PID is the supervisor's, and Log the path of the agent's log.
	PID int
	Log string
	// Names are those that the network namespace had when xroce was attached.
	Names []string
	// Leftover makes this a restart. The agent then starts only if the interface
	// runs one of these programs, and later makes way for any `xroce attach`.
	Leftover []ebpf.ProgramID
	// Attaching, if not nil, hears of each of the agent's programs before the interface has it.
	Attaching func(ebpf.ProgramID) `json:"-"`
}

func (s Supervision) restarted() bool { return len(s.Leftover) > 0 }

// livingPID returns 0 once the supervisor has gone.
func (s Supervision) livingPID() int {
	if os.Getppid() != s.PID {
		return 0
	}
	return s.PID
}

// ErrNoLeftover says that there is nothing for a restart to take over.
var ErrNoLeftover = errors.New("the interface no longer runs the program of the agent that died")

// CheckLeftover fails with ErrNoLeftover if an interface of the calling thread's
// network namespace has been deleted, detached or taken over since the agent died.
func (s Supervision) CheckLeftover(index int) error {
	if !s.restarted() {
		return nil
	}
	runs, err := loader.Runs(index, s.Leftover)
	if err == nil && !runs {
		return ErrNoLeftover
	}
	return err
}
