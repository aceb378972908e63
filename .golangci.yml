version: "2"
linters:
  default: standard
  enable: [bodyclose, errorlint, gocritic, misspell, nolintlint, revive, unconvert, unparam, wastedassign]
  settings:
    errcheck:
      exclude-functions:
        # Printing to a terminal or a response has nobody to report a failure to.
        - fmt.Fprint
        - fmt.Fprintf
        - fmt.Fprintln
    nolintlint:
      require-explanation: true
      require-specific: true
    staticcheck:
      # Tests read better with their few helpers unqualified.
      dot-import-whitelist: [github.com/grpclimit/grpclimit/internal/grpctest]
  exclusions:
    rules:
      - {path: _test\.go, linters: [revive], text: dot-imports} # as above
      # Nothing here closes a file that it has written, so Close has nothing to report.
      - {linters: [errcheck], text: '\.Close` is not checked'}
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
