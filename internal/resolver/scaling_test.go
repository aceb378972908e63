package resolver_test

import (
	"fmt"
	"runtime"
	"strings"
	"testing"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

// repeatEntry concatenates count copies of template, each with its index in place of "#".
func repeatEntry(count int, template string) string {
	var text strings.Builder
	for i := range count {
		text.WriteString(strings.ReplaceAll(template, "#", fmt.Sprint(i)))
	}
	return text.String()
}

// formatDescendingOverrides returns count overrides of one key, each ending before the previous one.
func formatDescendingOverrides(count int, separator string) string {
	var text strings.Builder
	for i := range count {
		until := time.Date(2200, 1, 1, 0, -i, 0, 0, time.UTC)
		fmt.Fprintf(&text, "%s- {limit: a, client: 'tenant:acme', rate: %d/s, until: %s}\n", separator, i+1, until.Format(time.RFC3339))
	}
	return text.String()
}

func measureAllocatedBytes(run func()) float64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	run()
	runtime.ReadMemStats(&after)
	return float64(after.TotalAlloc - before.TotalAlloc)
}

func TestParseAndResolve_TenfoldPolicy_AllocatesLinearly(t *testing.T) {
	const oneLimit = "server: {limits: {name: a, rate: 1/s}}\n"
	formatLimits := func(count int) string { return repeatEntry(count, "{name: Limit-#, rate: 1/s, unit: CUSTOM}, ") }
	formatMethods := func(count int) string {
		return "methods:\n" + repeatEntry(count, "  a.B/M#: {limits: {name: a, rate: 1/s}}\n")
	}
	for name, c := range map[string]struct {
		formatPolicy  func(count int) string
		expectedError string
	}{
		"scoped overrides of one name": {formatPolicy: func(count int) string {
			return formatMethods(count) + "overrides:\n" + repeatEntry(count, "- {limit: a, scope: a.B/M#, client: 'tenant:acme', rate: 2/s}\n")
		}},
		"overrides that lack a scope": {expectedError: "set scope", formatPolicy: func(count int) string {
			return formatMethods(count) + "overrides:\n" + repeatEntry(count, "- {limit: a, client: 'tenant:#', rate: 2/s}\n")
		}},
		"overrides of one key": {formatPolicy: func(count int) string { return oneLimit + "overrides:\n" + formatDescendingOverrides(count, "") }},
		"documents":            {formatPolicy: func(count int) string { return oneLimit + formatDescendingOverrides(count, "---\noverrides:\n") }},
		"limits and skips": {formatPolicy: func(count int) string {
			return ServerLimits(formatLimits(count)) + "\nservices: {a.B: {skip: [" + repeatEntry(count, "Limit-#, ") + "]}}"
		}},
		"uses": {formatPolicy: func(count int) string {
			return "shared: [" + formatLimits(count) + "]\nserver: {use: [" + repeatEntry(count, "Limit-#, ") + "]}"
		}},
		"one unknown name in every use": {expectedError: "not in the policy's shared limits", formatPolicy: func(count int) string {
			return "shared: [" + formatLimits(count) + "]\nserver: {use: [" + repeatEntry(count, "unknown, ") + "]}"
		}},
		"one unknown name in every skip": {expectedError: "no wider limit", formatPolicy: func(count int) string {
			return ServerLimits(formatLimits(count)) + "\nservices: {a.B: {skip: [" + repeatEntry(count, "unknown, ") + "]}}"
		}},
	} {
		t.Run(name, func(t *testing.T) {
			measure := func(count int) float64 {
				text := c.formatPolicy(count)
				sources := resolver.Sources{AllowUnknownNames: true, IgnoreAnnotations: true}
				parseBytes := measureAllocatedBytes(func() { sources.Policy = Policy(t, text) })
				return parseBytes + measureAllocatedBytes(func() {
					if _, err := resolver.Resolve(sources); c.expectedError == "" {
						RequireNoError(t, err)
					} else {
						RequireErrorContains(t, err, c.expectedError)
					}
				})
			}
			// Linear growth gives 10, and quadratic growth up to 100.
			const maxRatio = 15
			if ratio := measure(2000) / measure(200); ratio > maxRatio {
				t.Errorf("2,000 entries allocated %.1f times the bytes of 200, expected at most %d", ratio, maxRatio)
			}
		})
	}
}

func TestResolve_OverridesOfOneKey_AreSortedByEnd(t *testing.T) {
	text := ServerLimits("{name: a, rate: 1/s}") + "\noverrides:\n- {limit: a, client: 'tenant:acme', rate: 9/s}\n" + formatDescendingOverrides(3, "")
	table, err := resolver.Resolve(resolver.Sources{IgnoreAnnotations: true, Policy: Policy(t, text)})
	RequireNoError(t, err)
	Equal(t, "quotas", fmt.Sprint(table.Limits[0].PolicyOverrides["tenant:acme"]), "[3/s, burst 3 2/s, burst 2 1/s, burst 1 9/s, burst 9]")

	sameEndInAnotherZone := "- {limit: a, client: 'tenant:acme', rate: 5/s, until: 2200-01-01T01:00:00+01:00}"
	_, err = resolver.Resolve(resolver.Sources{IgnoreAnnotations: true, Policy: Policy(t, text+sameEndInAnotherZone)})
	RequireErrorContains(t, err, "overrides[4]", "keep one")
}
