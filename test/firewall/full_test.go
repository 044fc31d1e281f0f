//go:build full

package firewall_test

import "github.com/xroce/xroce/loader"

func init() { hooks = append(hooks, loader.Generic) }
