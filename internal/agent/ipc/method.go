package ipc

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
)

// None is the type of an empty request or reply.
type None struct{}

// A Method names a call and fixes the types that both ends use for it.
type Method[Request, Reply any] string

// Call runs the method at the other end and waits for its reply.
func (m Method[Request, Reply]) Call(ctx context.Context, c *Conn, request Request) (Reply, error) {
	reply, files, err := m.CallForFiles(ctx, c, request)
	CloseFiles(files)
	return reply, err
}

// CallForFiles is Call for a reply that carries descriptors. The caller owns them.
func (m Method[Request, Reply]) CallForFiles(ctx context.Context, c *Conn, request Request) (Reply, []*os.File, error) {
	var reply Reply
	body, err := json.Marshal(request)
	if err != nil {
		return reply, nil, err
	}
	answer, err := c.call(ctx, &message{Name: string(m), Body: body})
	if err != nil {
		return reply, nil, err
	}
	if err := json.Unmarshal(answer.Body, &reply); err != nil {
		CloseFiles(answer.files)
		return reply, nil, fmt.Errorf("malformed reply to %s: %w", m, err)
	}
	return reply, answer.files, nil
}

// Handle serves the method on c. Each call gets a goroutine of its own, and a
// context that is cancelled when the connection ends.
func (m Method[Request, Reply]) Handle(c *Conn, serve func(context.Context, Request) (Reply, error)) {
	m.HandleWithFiles(c, func(ctx context.Context, request Request) (Reply, []*os.File, error) {
		reply, err := serve(ctx, request)
		return reply, nil, err
	})
}

// HandleWithFiles is Handle for a reply that carries descriptors, which are
// closed at this end once they are sent.
func (m Method[Request, Reply]) HandleWithFiles(c *Conn, serve func(context.Context, Request) (Reply, []*os.File, error)) {
	c.register(route{name: string(m)}, func(ctx context.Context, call *message) (*message, error) {
		var request Request
		if err := json.Unmarshal(call.Body, &request); err != nil {
			return nil, fmt.Errorf("malformed %s request: %w", m, err)
		}
		reply, files, err := serve(ctx, request)
		if err != nil {
			return nil, err
		}
		body, err := json.Marshal(reply)
		if err != nil {
			CloseFiles(files)
			return nil, err
		}
		return &message{Body: body, files: files}, nil
	})
}

// A Notice names a message that has no reply. Notices and replies arrive in the
// order in which they were sent.
type Notice[Body any] string

// Send queues the notice. It does not block; if the peer has stopped reading
// and too much is queued, the connection ends.
func (n Notice[Body]) Send(c *Conn, body Body) { n.send(c, "", body) }

// Update is Send for news that outdates earlier news of the same subject. It
// replaces a notice that is still queued, so a stopped peer builds no backlog.
func (n Notice[Body]) Update(c *Conn, subject string, body Body) {
	n.send(c, string(n)+" "+subject, body)
}

func (n Notice[Body]) send(c *Conn, key string, body Body) {
	text, err := json.Marshal(body)
	if err != nil {
		c.Close() // better than to lose a notice unseen
		return
	}
	_ = c.send(&message{Name: string(n), Body: text}, key) // a failure ends the connection
}

// Handle receives the notice on c. Nothing else is read until receive returns,
// so it must not wait for anything that a peer can prolong.
func (n Notice[Body]) Handle(c *Conn, receive func(Body)) {
	c.register(route{name: string(n), notice: true}, func(_ context.Context, m *message) (*message, error) {
		var body Body
		if err := json.Unmarshal(m.Body, &body); err != nil {
			return nil, err
		}
		receive(body)
		return &message{}, nil
	})
}
