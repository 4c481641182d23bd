version: "2"

run:
  build-tags: [e2e, bench, vm]
  allow-serial-runners: true

linters:
  default: standard
  enable:
    - bidichk
    - copyloopvar
    - depguard
    - durationcheck
    - errname
    - errorlint
    - exhaustive
    - gocheckcompilerdirectives
    - gocognit
    - gocritic
    - intrange
    - lll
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
    # Imports point down only. Each rule lists what a folder may import of this project.
    # docs/architecture.md draws the layers.
    depguard:
      rules:
        plugin:
          files: ["**/pkg/plugin/**", "!$test"]
          list-mode: lax
          deny: &upward
            - pkg: github.com/localpath-csi/localpath-csi/pkg/
              desc: imports point down only (see docs/architecture.md)
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/plugin/
            - github.com/localpath-csi/localpath-csi/pkg/kube
            - github.com/localpath-csi/localpath-csi/pkg/api/
            - github.com/localpath-csi/localpath-csi/pkg/archive$
            - github.com/localpath-csi/localpath-csi/pkg/config
            - github.com/localpath-csi/localpath-csi/pkg/volume
        controller:
          files: ["**/pkg/controller/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/controller/
            - github.com/localpath-csi/localpath-csi/pkg/server
            - github.com/localpath-csi/localpath-csi/pkg/csi
            - github.com/localpath-csi/localpath-csi/pkg/kube
            - github.com/localpath-csi/localpath-csi/pkg/api/
            - github.com/localpath-csi/localpath-csi/pkg/transfer
            - github.com/localpath-csi/localpath-csi/pkg/volume
        node:
          files: ["**/pkg/node/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/node/
            - github.com/localpath-csi/localpath-csi/pkg/server
            - github.com/localpath-csi/localpath-csi/pkg/csi
            - github.com/localpath-csi/localpath-csi/pkg/kube
            - github.com/localpath-csi/localpath-csi/pkg/api/
            - github.com/localpath-csi/localpath-csi/pkg/engine$
            - github.com/localpath-csi/localpath-csi/pkg/shared$
            - github.com/localpath-csi/localpath-csi/pkg/backend
            - github.com/localpath-csi/localpath-csi/pkg/backup$
            - github.com/localpath-csi/localpath-csi/pkg/restic/storage
            - github.com/localpath-csi/localpath-csi/pkg/disk
            - github.com/localpath-csi/localpath-csi/pkg/config
            - github.com/localpath-csi/localpath-csi/pkg/transfer
            - github.com/localpath-csi/localpath-csi/pkg/archive
            - github.com/localpath-csi/localpath-csi/pkg/tree
            - github.com/localpath-csi/localpath-csi/pkg/host/
            - github.com/localpath-csi/localpath-csi/pkg/volume
        server:
          files: ["**/pkg/server/**", "**/pkg/csi/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/api/
            - github.com/localpath-csi/localpath-csi/pkg/engine$
            - github.com/localpath-csi/localpath-csi/pkg/volume
        kube:
          files: ["**/pkg/kube/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/kube
            - github.com/localpath-csi/localpath-csi/pkg/api/
            - github.com/localpath-csi/localpath-csi/pkg/transfer
            - github.com/localpath-csi/localpath-csi/pkg/volume
        api:
          files: ["**/pkg/api/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/api/
            - github.com/localpath-csi/localpath-csi/pkg/volume
        shared:
          files: ["**/pkg/shared/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/shared/
            - github.com/localpath-csi/localpath-csi/pkg/engine
            - github.com/localpath-csi/localpath-csi/pkg/backend$
            - github.com/localpath-csi/localpath-csi/pkg/config
            - github.com/localpath-csi/localpath-csi/pkg/tree
            - github.com/localpath-csi/localpath-csi/pkg/host/
            - github.com/localpath-csi/localpath-csi/pkg/stored
            - github.com/localpath-csi/localpath-csi/pkg/volume
        engine:
          files: ["**/pkg/engine/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/engine/
            - github.com/localpath-csi/localpath-csi/pkg/backend$
            - github.com/localpath-csi/localpath-csi/pkg/disk
            - github.com/localpath-csi/localpath-csi/pkg/nodestate
            - github.com/localpath-csi/localpath-csi/pkg/config
            - github.com/localpath-csi/localpath-csi/pkg/tree
            - github.com/localpath-csi/localpath-csi/pkg/host/
            - github.com/localpath-csi/localpath-csi/pkg/volume
        storage:
          files: ["**/pkg/backend/**", "**/pkg/disk/**", "**/pkg/nodestate/**", "**/pkg/config/**", "**/pkg/transfer/**", "**/pkg/archive/**", "!**/pkg/backend/backendtest/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/backend
            - github.com/localpath-csi/localpath-csi/pkg/archive
            - github.com/localpath-csi/localpath-csi/pkg/tree
            - github.com/localpath-csi/localpath-csi/pkg/host/
            - github.com/localpath-csi/localpath-csi/pkg/stored
            - github.com/localpath-csi/localpath-csi/pkg/volume
        backup:
          files: ["**/pkg/backup/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/backup/
            - github.com/localpath-csi/localpath-csi/pkg/restic
            - github.com/localpath-csi/localpath-csi/pkg/tree
            - github.com/localpath-csi/localpath-csi/pkg/host/
            - github.com/localpath-csi/localpath-csi/pkg/volume
        restic:
          files: ["**/pkg/restic/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/restic/
            - github.com/localpath-csi/localpath-csi/pkg/host/
        tree:
          files: ["**/pkg/tree/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/tree
            - github.com/localpath-csi/localpath-csi/pkg/host/
            - github.com/localpath-csi/localpath-csi/pkg/volume
        host:
          files: ["**/pkg/host/**", "!$test"]
          list-mode: lax
          deny: *upward
          allow:
            - github.com/localpath-csi/localpath-csi/pkg/host/
        nouns:
          files: ["**/pkg/volume/**", "**/pkg/stored/**", "!$test"]
          deny: *upward
    errcheck:
      check-type-assertions: true
    exhaustive:
      default-signifies-exhaustive: true
    gocognit:
      min-complexity: 30
    lll:
      line-length: 120
      tab-width: 4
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
