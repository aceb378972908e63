package model

import (
	"flag"
	"fmt"
	"log/slog"
	"runtime"
	"slices"
	"sync"
	"testing"
)

var (
	firstSeed = flag.Uint64("first-seed", 1, "the seed of the first scenario")
	seedCount = flag.Uint64("seeds", 700, "how many scenarios to generate")
)

func TestMain(m *testing.M) {
	slog.SetDefault(slog.New(slog.DiscardHandler)) // the limiter warns of missing keys
	m.Run()
}

// TestGeneratedScenarios checks the limiter against the model. It stops at the first seed of each kind of failure.
func TestGeneratedScenarios(t *testing.T) {
	var failedChecks sync.Map
	shardCount := uint64(runtime.GOMAXPROCS(0))
	for shard := range shardCount {
		t.Run(fmt.Sprint("shard", shard), func(t *testing.T) {
			t.Parallel()
			for seed := *firstSeed + shard; seed < *firstSeed+*seedCount; seed += shardCount {
				s := generateScenario(seed)
				found := checkScenario(t, s)
				if found == nil {
					continue
				}
				if _, isKnown := failedChecks.LoadOrStore(found.check, true); isKnown {
					continue
				}
				s, found = minimize(t, s, found)
				t.Errorf("seed %d (run it with -first-seed %[1]d -seeds 1): %v\nrequireScenario(t, %s)", seed, found, formatScenario(s))
			}
		})
	}
}

// requireScenario fails the test unless every check holds for s.
func requireScenario(t *testing.T, s Scenario) {
	t.Helper()
	if found := checkScenario(t, s); found != nil {
		t.Fatal(found)
	}
}

// checkScenario runs s, and then again without its observer and its shadow limits, which must change no result.
func checkScenario(t *testing.T, s Scenario) *failure {
	records, found := runScenario(t, &s)
	if found != nil {
		return found
	}
	plain, isDifferent := removeObservation(s)
	if !isDifferent {
		return nil
	}
	plainRecords, found := runScenario(t, &plain)
	if found != nil {
		found.detail = "without the observer and the shadow limits: " + found.detail
		return found
	}
	for i := range min(len(records), len(plainRecords)) {
		// A shadow limit can make an action possible, and the runs then differ in their input.
		if records[i].input != plainRecords[i].input {
			break
		}
		if records[i] != plainRecords[i] {
			return &failure{check: "a shadow limit or an observer changes no result", detail: fmt.Sprintf("got %+v with them, and %+v without", records[i], plainRecords[i])}
		}
	}
	return nil
}

// removeObservation returns s without its observer and the limits that are always in shadow.
func removeObservation(s Scenario) (plain Scenario, isDifferent bool) {
	isDifferent = s.Config.Observer
	plain = s.mapPolicies(func(p *Policy) {
		for _, l := range slices.Clone(p.Limits) {
			if !s.hasLimit(func(other Limit) bool { return other.Name == l.Name && !other.Shadow }) {
				removeLimit(p, l.Name)
				isDifferent = true
			}
		}
		normalizePolicy(p)
	})
	plain.Config.Observer, plain.Config.PeekAlways = false, false
	return plain, isDifferent
}
