package engine

import "sync"

// running holds each *Engine that has a background goroutine.
var running sync.Map

// BeforeExit sends what waits for company in any engine, since no timer will. A program
// may exit as soon as it has its last message, with that message's ACK still waiting.
func BeforeExit() {
	running.Range(func(key, _ any) bool {
		if e := key.(*Engine); e.Enter() {
			e.Leave()
		}
		return true
	})
}
