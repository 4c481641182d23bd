version: "2"

run:
  build-tags: [e2e, bench, vm]
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bidichk
    - copyloopvar
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocognit
    - gocritic
    - intrange
    - makezero
    - misspell
    - modernize
    - nilerr
    - nilnesserr
    - nolintlint
    - predeclared
    - reassign
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      check-type-assertions: true
    exhaustive:
      default-signifies-exhaustive: true
    gocognit:
      min-complexity: 30
    nolintlint:
      require-explanation: true
      require-specific: true
  exclusions:
    presets:
      - comments
    rules:
      # What must last is synced and checked before it is closed, so Close has nothing left to report.
      - linters: [errcheck]
        text: Error return value of `.*\b(Close|Fprint(f|ln)?)` is not checked

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/localpath-csi/localpath-csi]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
