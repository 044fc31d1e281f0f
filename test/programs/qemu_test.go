//go:build full

package programs

import (
	"bytes"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/xroce/xroce/internal/xrocetest"
)

// The guest's memory has a counter, which it increments for ever, and random bytes.
const counterAddress, payloadAddress, payloadSize = 0x500, 16 << 20, 32 << 20

func countingFirmware() []byte {
	const resetVector = 0xfff0
	rom := make([]byte, 1<<16)
	// again: inc dword [counterAddress]; jmp again
	copy(rom[resetVector:], []byte{0x66, 0xff, 0x06, counterAddress & 0xff, counterAddress >> 8, 0xeb, 0xf9})
	return rom
}

func writeTemporary(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "file")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

// A machine is QEMU under xroce run, and its QMP connection.
type machine struct {
	*xrocetest.Process
	t       *testing.T
	conn    net.Conn
	replies *json.Decoder
}

func (n node) startMachine(t *testing.T, flags string) *machine {
	t.Helper()
	socket := filepath.Join(prefix, "tmp", rand.Text()) // t.TempDir is too long for an address
	m := &machine{t: t, Process: n.start(t, fmt.Sprintf(
		"qemu-system-x86_64 -nodefaults -no-user-config -display none -accel tcg -m 64 -bios %s -qmp unix:%s,server=on,wait=off %s",
		writeTemporary(t, countingFirmware()), socket, flags))}
	xrocetest.Eventually(t, "QEMU to start", func() bool {
		m.conn, _ = net.Dial("unix", socket)
		return m.conn != nil
	})
	t.Cleanup(func() { _ = m.conn.Close() })
	m.replies = json.NewDecoder(m.conn)
	m.execute("qmp_capabilities", "")
	return m
}

// execute returns the status in a command's reply, if there is one.
func (m *machine) execute(command, arguments string) string {
	m.t.Helper()
	err := m.conn.SetDeadline(time.Now().Add(xrocetest.Patience))
	if err == nil {
		_, err = fmt.Fprintf(m.conn, `{"execute": %q, "arguments": {%s}}`, command, arguments)
	}
	var reply struct {
		Return *struct{ Status string }
		Error  *struct{ Desc string }
	}
	for err == nil && reply.Return == nil && reply.Error == nil { // the rest are events
		err = m.replies.Decode(&reply)
	}
	if err != nil || reply.Error != nil || reply.Return.Status == "failed" {
		m.t.Fatalf("%s failed: %v, %v\n%s", command, err, reply.Error, m.Stderr())
	}
	return reply.Return.Status
}

func (m *machine) await(query, status string) {
	m.t.Helper()
	xrocetest.Eventually(m.t, query+" to give "+status, func() bool { return m.execute(query, "") == status })
}

func (m *machine) read(address, size int) []byte {
	m.t.Helper()
	file := writeTemporary(m.t, nil)
	m.execute("pmemsave", fmt.Sprintf(`"val": %d, "size": %d, "filename": %q`, address, size, file))
	content, err := os.ReadFile(file)
	if err != nil {
		m.t.Fatal(err)
	}
	return content
}

func (m *machine) counter() uint32 { return binary.LittleEndian.Uint32(m.read(counterAddress, 4)) }

func (m *machine) awaitCounting() {
	m.t.Helper()
	before := m.counter()
	xrocetest.Eventually(m.t, "the guest to count", func() bool { return m.counter() != before })
}

func TestQEMUMigration(t *testing.T) {
	payload := make([]byte, payloadSize)
	rand.Read(payload)
	for _, capabilities := range []string{"", `{"capability": "rdma-pin-all", "state": true}`} {
		t.Run(fmt.Sprint("pin all ", strings.Contains(capabilities, "pin")), func(t *testing.T) {
			l := startLab(t)
			uri := fmt.Sprintf(`"uri": "rdma:%s:4444"`, l.server.IPv4)
			source := l.client.startMachine(t, fmt.Sprintf("-device loader,force-raw=on,addr=%d,file=%s", payloadAddress, writeTemporary(t, payload)))
			source.awaitCounting()
			// The target starts paused, so that the two can be compared.
			target := l.server.startMachine(t, "-S -incoming defer")
			target.execute("migrate-incoming", uri)

			source.execute("migrate-set-capabilities", `"capabilities": [`+capabilities+`]`)
			source.execute("migrate", uri)
			source.await("query-migrate", "completed")
			target.await("query-status", "paused")
			if got, want := target.counter(), source.counter(); got != want {
				t.Errorf("the guest had counted to %d, and arrived with %d", want, got)
			}
			if !bytes.Equal(target.read(payloadAddress, payloadSize), payload) {
				t.Error("the guest's memory has changed")
			}
			requireReceived(t, payloadSize, l.server)
			target.execute("cont", "")
			target.awaitCounting()
		})
	}
}
