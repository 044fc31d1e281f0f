package main

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/xroce/xroce/verbs"
	"github.com/xroce/xroce/verbs/cm"
)

const patience = 30 * time.Second

type client struct {
	link
	table verbs.Region
}

func runClient(host *cm.Host, pd *verbs.PD, address string) error {
	l, err := newLink(pd)
	if err != nil {
		return err
	}
	conn, err := host.Dial(context.Background(), address, l.qp, cm.Options{})
	if err != nil {
		return err
	}
	defer conn.Close()
	c := client{link: l}
	if _, err := binary.Decode(conn.Peer().PrivateData, binary.BigEndian, &c.table); err != nil {
		return err
	}
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		answer, err := c.do(lines.Text())
		if err != nil {
			return err
		}
		fmt.Println(answer)
	}
	return lines.Err()
}

// do returns an error only if the connection is no longer of use.
func (c client) do(line string) (answer string, err error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	verb, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
	switch key, value, _ := strings.Cut(strings.TrimSpace(rest), " "); {
	case verb == "get" && key != "":
		return c.get(ctx, key)
	case verb == "put" && key != "":
		return c.put(ctx, key, value)
	}
	return `say "put KEY VALUE" or "get KEY"`, nil
}

func (c client) get(ctx context.Context, key string) (string, error) {
	for offset := range places(key) {
		held, value, err := c.readSlot(ctx, offset)
		if err != nil || held == key {
			return strconv.Quote(value), err
		}
		if held == "" {
			break
		}
	}
	return "not found", nil
}

func (c client) readSlot(ctx context.Context, offset int) (key, value string, err error) {
	for ctx.Err() == nil {
		if _, err := c.exchange(ctx, verbs.SendWR{Op: verbs.Read, Local: c.buffer.Slice(0, slotSize), Remote: c.table.At(offset)}); err != nil {
			return "", "", err
		}
		if key, value, intact := c.slot().entry(); intact {
			return key, value, nil
		}
	}
	return "", "", errors.New("the server has stopped in the middle of a write")
}

func (c client) put(ctx context.Context, key, value string) (string, error) {
	entry, tooLong := newSlot(key, value)
	if tooLong != nil {
		return fmt.Sprint(tooLong), nil
	}
	if err := c.postReceive(); err != nil {
		return "", err
	}
	answer, err := c.exchange(ctx, verbs.SendWR{Op: verbs.Send, Flags: verbs.Unsignaled, Inline: entry[:]})
	if answer.Imm != stored {
		return "the table is full", err
	}
	return "ok", err
}
