package client

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/xroce/xroce/internal/agent/protocol"
	"github.com/xroce/xroce/internal/roce/driver"
)

const (
	// A neighbour that does not answer takes seconds, and must not hold up the rest.
	resolveAtOnce = 256
	resolvePause  = time.Second
)

// followAgents moves the context to each new agent, until it is closed or removed.
func (c *control) followAgents(ctx context.Context) {
	for ctx.Err() == nil {
		if err := c.current().persist(ctx, c.reconnect); errors.Is(err, ErrRemoved) {
			c.record(func() { c.removed = true })
			return
		}
	}
}

func (c *control) current() *Session {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.session
}

// once runs f on the session, which is not replaced meanwhile.
func (c *control) once(f func(*Session) error) error {
	c.calls.RLock()
	defer c.calls.RUnlock()
	return f(c.session)
}

// withRetry is once that tries again if there is a new agent already.
func (c *control) withRetry(f func(*Session) error) error {
	err := c.once(f)
	if errors.Is(err, ErrNoAgent) && c.reconnect() == nil {
		return c.once(f)
	}
	return err
}

// reconnect makes one attempt to replace a session that has ended.
func (c *control) reconnect() error {
	c.calls.Lock()
	defer c.calls.Unlock()
	old := c.session
	if old.Context().Err() == nil {
		return nil
	}
	next, err := old.successor(protocol.ResumeSession)
	if err != nil {
		return err
	}
	c.record(func() {
		c.routes.orphan()
		c.resumed = true
	})
	c.listen(next)
	if err := c.resume(next); err != nil {
		next.Close()
		return err
	}
	c.mu.Lock()
	c.session = next
	c.mu.Unlock()
	old.Close()
	if l := c.shared.Load(); l != nil {
		l.Forget()
	}
	go c.resolveAgain(next)
	return nil
}

// resume claims the context, and gives back what it let go of with no agent to hear.
func (c *control) resume(s *Session) error {
	held, err := Call(s, protocol.Resume, c.claim)
	if err != nil {
		return err
	}
	if !held.Known {
		c.session.removed.Store(true)
		return ErrRemoved
	}
	for _, segment := range held.Segments {
		if _, wanted := c.segments.Load(segment); !wanted {
			_, _ = Call(s, protocol.RemoveSegment, segment) // if this agent has gone too, the next is told
		}
	}
	for _, membership := range held.Groups {
		if _, wanted := c.groups.Load(membership); !wanted {
			_, _ = Call(s, protocol.Leave, membership)
		}
	}
	return nil
}

// resolveAgain has the new agent follow every route. One that it cannot resolve yet,
// as while the link is down, stands as it was and is tried again.
func (c *control) resolveAgain(s *Session) {
	for {
		c.mu.Lock()
		orphans := c.routes.orphans()
		c.mu.Unlock()
		if len(orphans) == 0 {
			return
		}
		var asking sync.WaitGroup
		turns := make(chan struct{}, resolveAtOnce)
		for _, ends := range orphans {
			turns <- struct{}{}
			asking.Go(func() {
				c.follow(ends)
				<-turns
			})
		}
		asking.Wait()
		select {
		case <-s.Done():
			return
		case <-time.After(resolvePause):
		}
	}
}

func (c *control) follow(ends driver.Ends) {
	_ = c.once(func(s *Session) error {
		_, err := c.ask(s, ends)
		if err == nil {
			c.Forget(ends) // the agent's hold stays while the route has other users
		}
		return err
	})
}
