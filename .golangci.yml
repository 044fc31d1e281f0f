version: "2"

run:
  build-tags: [full]

linters:
  default: standard
  enable:
    - bidichk
    - copyloopvar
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
