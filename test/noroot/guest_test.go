//go:build full

package noroot_test

import (
	"context"
	"fmt"
	"testing"

	"github.com/xroce/xroce/internal/xrocetest"
	"github.com/xroce/xroce/testenv"
	"github.com/xroce/xroce/testenv/guest"
)

func TestSoftRoCEHoldsThePort(t *testing.T) {
	bridge := testenv.StartBridge(t, 1, testenv.Options{})
	g := guest.Boot(t, guest.Options{Bridge: bridge})
	ctx, cancel := context.WithTimeout(t.Context(), xrocetest.Patience)
	defer cancel()
	result, err := g.Run(ctx, fmt.Sprintf(`setpriv --reuid=%[1]d --regid=%[1]d --clear-groups sh -c '%[2]s open "" && ! %[2]s call %[3]s:7007 2>&1'`,
		nobodyUID, program, bridge.Hosts[0].IPv4))
	check(t, err)
	requireMatch(t, `(?s)verified on .*Soft-RoCE \(the module rdma_rxe\) holds UDP port 4791`, result.Stdout)
}
