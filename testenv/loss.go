package testenv

import (
	"bytes"
	"context"
	"fmt"
	"math"
	"regexp"
	"strconv"
	"strings"
)

const lossScale = 1_000_000

// lossRules replaces the rule in one transaction, and keeps its counter.
const lossRules = `
add table bridge testenv
add counter bridge testenv lost
add chain bridge testenv loss { type filter hook forward priority 0; }
flush chain bridge testenv loss
add rule bridge testenv loss udp dport 4791 numgen random mod %d offset 1 <= %d counter name lost drop
`

var counterPackets = regexp.MustCompile(`packets (\d+)`)

// SetLoss makes the bridge drop a random fraction, from 0 to 1, of the RoCEv2
// packets that cross it. Other traffic is spared. It needs the nft program. The hosts
// segment their trains from then on, since the bridge would drop one whole.
func (b *Bridge) SetLoss(fraction float64) error {
	if !(fraction >= 0 && fraction <= 1) {
		return fmt.Errorf("a loss of %v is out of range: use 0 to 1", fraction)
	}
	for _, host := range b.Hosts {
		if err := host.Do(func() error { return setFeature(host.Interface, "tx-udp-segmentation", false) }); err != nil {
			return err
		}
	}
	_, err := b.nft(fmt.Sprintf(lossRules, lossScale, int(math.Round(fraction*lossScale))))
	return err
}

// Lost returns how many packets have been dropped since the first SetLoss.
func (b *Bridge) Lost() (uint64, error) {
	listing, err := b.nft("list counter bridge testenv lost")
	if err != nil {
		return 0, err
	}
	match := counterPackets.FindSubmatch(listing)
	if match == nil {
		return 0, fmt.Errorf("nft listed no packet count: %q", listing)
	}
	return strconv.ParseUint(string(match[1]), 10, 64)
}

func (b *Bridge) nft(script string) ([]byte, error) {
	cmd := b.Switch.Command(context.Background(), "nft", "-f", "-")
	cmd.Stdin = strings.NewReader(script)
	output, err := cmd.CombinedOutput()
	if err != nil {
		return nil, fmt.Errorf("nft, from the nftables package: %w: %s", err, bytes.TrimSpace(output))
	}
	return output, nil
}
