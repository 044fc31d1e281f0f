package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/prometheus/procfs"
)

// output runs a command. Its error quotes the command's last words.
func output(cmd *exec.Cmd) (string, error) {
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Run()
	return stdout.String(), withLastWords(err, stdout.String()+stderr.String())
}

func withLastWords(err error, text string) error {
	if err == nil {
		return nil
	}
	words := strings.Join(strings.Fields(text), " ")
	return fmt.Errorf("%w: %q", err, words[max(0, len(words)-300):])
}

// An exchange is a server and its one client.
type exchange struct {
	network        network
	server, client []string
	// port is the TCP port that the client needs open. Without one, a client whose
	// error holds the words tooEarly is started again.
	port     uint64
	tooEarly string
}

// converse runs both ends, and returns what each printed.
func (l *lab) converse(ctx context.Context, x exchange) (client, server string, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	onA, onB := l.A.Command, l.B.Command
	switch x.network {
	case softRoCE:
		onA, onB = exec.CommandContext, exec.CommandContext
	case oneDevice:
		onA = onB
	default:
	}
	var stdout, stderr bytes.Buffer
	cmd := onB(ctx, x.server[0], x.server[1:]...)
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	if err := cmd.Start(); err != nil {
		return "", "", err
	}
	var serverErr error
	alive, exited := context.WithCancel(context.Background())
	go func() {
		serverErr = cmd.Wait()
		exited()
	}()
	err = errors.New("its server never listened")
	for alive.Err() == nil {
		time.Sleep(time.Duration(l.slowdown) * 5 * time.Millisecond)
		if x.port != 0 && !listening(cmd.Process.Pid, x.port) {
			continue
		}
		client, err = output(onA(ctx, x.client[0], x.client[1:]...))
		if err == nil || x.tooEarly == "" || !strings.Contains(err.Error(), x.tooEarly) {
			break
		}
	}
	if err != nil {
		cancel()
		err = fmt.Errorf("client: %w", err)
	}
	if <-alive.Done(); serverErr != nil {
		err = errors.Join(err, fmt.Errorf("server: %w", withLastWords(serverErr, stdout.String()+stderr.String())))
	}
	return client, stdout.String(), err
}

// listening looks in a process's namespace. To connect would use up its one client.
func listening(pid int, port uint64) bool {
	const listen = 10 // TCP_LISTEN
	proc, err := procfs.NewFS("/proc/" + strconv.Itoa(pid))
	if err != nil {
		return false
	}
	//nolint:staticcheck // Netlink would need a socket in the namespace, and inet_diag in the guest.
	for _, table := range []func() (procfs.NetTCP, error){proc.NetTCP, proc.NetTCP6} {
		sockets, _ := table() // A process that has exited has none.
		for _, s := range sockets {
			if s.St == listen && s.LocalPort == port {
				return true
			}
		}
	}
	return false
}

// lastRow returns the last line of a table that has so many columns, of which
// those that are asked for are positive numbers.
func lastRow(text string, columns int, wanted ...int) ([]float64, error) {
	for _, line := range slices.Backward(strings.Split(text, "\n")) {
		fields := strings.Fields(strings.ReplaceAll(line, ",", " "))
		if len(fields) != columns {
			continue
		}
		var values []float64
		for _, i := range wanted {
			if v, err := strconv.ParseFloat(fields[i], 64); err == nil && v > 0 {
				values = append(values, v)
			}
		}
		if len(values) == len(wanted) {
			return values, nil
		}
	}
	return nil, withLastWords(errors.New("no row of results"), text)
}

// words splits a formatted command at its spaces.
func words(format string, args ...any) []string { return strings.Fields(fmt.Sprintf(format, args...)) }
