// Package examples_test runs the examples that exit by themselves.
package examples_test

import (
	"fmt"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
)

func run(t *testing.T, example string) []byte {
	output, err := exec.Command("go", "run", "-ldflags=-w", "./"+example).CombinedOutput()
	RequireNoError(t, err)
	return output
}

// How much either server finishes depends on what else the machine is doing.
func TestSheddingFinishesMoreInTheOverloadExample(t *testing.T) {
	InThreeTries(t, "shedding finishes half as much again", func() bool {
		output := run(t, "overload")
		t.Logf("%s", output)
		finished := func(server string) (calls int) {
			_, figure, _ := strings.Cut(string(output), server+": ")
			_, err := fmt.Sscan(figure, &calls)
			RequireNoError(t, err)
			return calls
		}
		return finished("ShedOverload") > finished("unprotected")*3/2
	})
}

func TestExamplesShowWhatTheyClaim(t *testing.T) {
	for example, lines := range map[string][]string{
		"quickstart": {
			`greedy client: .*, [1-9]\d* refused\n  ResourceExhausted: rate limit "per-client" .*retry in \d+ms`,
			`second client: .*, 0 refused`,
			`login client: .*, 3 refused\n.*"shop.v1.Accounts/Login"`,
			`paced client: .*, 0 refused`,
		},
		"ingest":   {`acme: concurrency limit "streams"`, `(?s)acme: 1048576 bytes.*acme: 1048576 bytes`, `globex: 1048576 bytes`},
		"metered":  {`acme sends 50 searches at once: 2\d served\n.*"tokens"`, `globex sends 90 searches at once: 60 served\n.*"requests"`, `15 uploads at once: 5 served`},
		"batch":    {`160 calls took .*, and 0 failed`},
		"replicas": {`share the limit: 3\d admitted, by replica \[30 `, `is spent: \d admitted`, `share again: 3\d admitted, by replica \[30 `},
	} {
		t.Run(example, func(t *testing.T) {
			if example == "replicas" || example == "metered" {
				redistest.Programs(t)
			}
			output := run(t, example)
			for _, line := range lines {
				if !regexp.MustCompile(line).Match(output) {
					t.Errorf("no match for %s in:\n%s", line, output)
				}
			}
		})
	}
}
