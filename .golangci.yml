version: "2"

run:
  build-tags: [full]

linters:
  default: standard
  enable:
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - gocheckcompilerdirectives
    - gocognit
    - gocritic
    - intrange
    - makezero
    - mirror
    - nilerr
    - nolintlint
    - reassign
    - revive
    - unconvert
    - usestdlibvars
    - usetesting
    - wastedassign
  settings:
    # The directions of imports: see docs/architecture.md.
    depguard:
      rules:
        # No wire format and no BPF type.
        api:
          files: ["**/verbs/*.go", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - golang.org/x/sys/unix
            - github.com/xroce/xroce/internal/agent/ondemand
            - github.com/xroce/xroce/internal/engine
            - github.com/xroce/xroce/internal/notify
            - github.com/xroce/xroce/internal/provider
            - github.com/xroce/xroce/internal/rdma
            - github.com/xroce/xroce/internal/iwarp/host
            - github.com/xroce/xroce/internal/roce$
            - github.com/xroce/xroce/verbs/congestion
        # What every transport shares knows of none.
        neutral:
          files: ["**/internal/rdma/**", "**/internal/engine/**", "**/internal/provider/**", "**/verbs/congestion/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - golang.org/x/sys/unix
            - github.com/xroce/xroce/internal/engine
            - github.com/xroce/xroce/internal/mono
            - github.com/xroce/xroce/internal/rdma
            - github.com/xroce/xroce/verbs/congestion
        # A provider imports neither verbs nor another provider.
        roce:
          files: ["**/internal/roce/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - golang.org/x/sys/unix
            - github.com/cilium/ebpf
            - github.com/xroce/xroce/bpf
            - github.com/xroce/xroce/maps
            - github.com/xroce/xroce/internal/bpfvm
            - github.com/xroce/xroce/internal/engine
            - github.com/xroce/xroce/internal/link
            - github.com/xroce/xroce/internal/mono
            - github.com/xroce/xroce/internal/provider
            - github.com/xroce/xroce/internal/rdma
            - github.com/xroce/xroce/internal/roce
            - github.com/xroce/xroce/verbs/congestion
        # Only its ties to the host, in package host, know of anything above.
        iwarp:
          files: ["**/internal/iwarp/**", "!**/internal/iwarp/host/**", "!$test"]
          list-mode: strict
          allow:
            - $gostd
            - golang.org/x/sys
            - github.com/xroce/xroce/internal/engine
            - github.com/xroce/xroce/internal/iwarp
            - github.com/xroce/xroce/internal/mono
            - github.com/xroce/xroce/internal/namespace
            - github.com/xroce/xroce/internal/provider
            - github.com/xroce/xroce/internal/rdma
            - github.com/xroce/xroce/verbs/congestion
        # The responder and the ways to it lie beneath the provider and the agent.
        kernel:
          files: ["**/bpf/**", "**/maps/**", "**/loader/**", "**/internal/link/**", "**/internal/bpfvm/**", "**/internal/hostnet/**", "!$test"]
          deny:
            - pkg: github.com/xroce/xroce/verbs
            - pkg: github.com/xroce/xroce/internal/agent
            - pkg: github.com/xroce/xroce/internal/engine
            - pkg: github.com/xroce/xroce/internal/provider
            - pkg: github.com/xroce/xroce/internal/roce$
        # Package verbs starts agents, and so lies above them.
        agent:
          files: ["**/internal/agent/**", "!$test"]
          deny:
            - pkg: github.com/xroce/xroce/verbs$
            - pkg: github.com/xroce/xroce/verbs/cm
        # These know an agent only by its socket.
        client:
          files: ["**/internal/agent/client/**", "**/internal/agent/protocol/**", "**/internal/agent/ipc/**", "**/verbs/cm/**", "!$test"]
          deny:
            - pkg: go.uber.org/zap
            - pkg: github.com/xroce/xroce/loader
            - pkg: github.com/xroce/xroce/internal/agent$
            - pkg: github.com/xroce/xroce/internal/hostnet$
        # The product imports no tool and no test.
        library:
          files: ["**/bpf/**", "**/maps/**", "**/loader/**", "**/verbs/**", "**/internal/**", "!**/internal/xrocetest/**", "!**/testenv/**", "!$test"]
          deny:
            - pkg: github.com/xroce/xroce/cmd
            - pkg: github.com/xroce/xroce/test
            - pkg: github.com/xroce/xroce/bench
    gocognit:
      min-complexity: 30
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      # Errors from Close and from printing may go unchecked.
      - std-error-handling
    rules:
      # QPs are queue pairs, not queries per second.
      - linters: [revive]
        text: "should be \\w*QPS"

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/xroce/xroce]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
