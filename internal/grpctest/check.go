package grpctest

import (
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"
)

// Equal fails the test unless got equals expected.
func Equal[T comparable](t testing.TB, what string, got, expected T) {
	t.Helper()
	if got != expected {
		t.Errorf("%s: got %v, expected %v", what, got, expected)
	}
}

// RequireNoError ends the test on an error.
func RequireNoError(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Contains fails the test unless text has every part.
func Contains(t testing.TB, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%q is missing from:\n%.3000s", part, text)
		}
	}
}

// RequireErrorContains fails the test unless err's text has every part.
func RequireErrorContains(t testing.TB, err error, parts ...string) {
	t.Helper()
	if err == nil {
		t.Fatalf("got no error, expected one with %q", parts)
	}
	Contains(t, err.Error(), parts...)
}

// WaitUntil ends the test unless done reports true within 30 seconds.
func WaitUntil(t testing.TB, what string, done func() bool) {
	t.Helper()
	for deadline := time.Now().Add(30 * time.Second); !done(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}

// InThreeTries is for a load whose result the scheduler, or a stall of the machine, can spoil.
func InThreeTries(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for range 3 {
		if holds() {
			return
		}
	}
	t.Errorf("three tries did not show that %s", what)
}

// LiveHeap returns the bytes that survive garbage collection.
func LiveHeap() int {
	runtime.GC()
	runtime.GC() // pools empty on the second
	var stats runtime.MemStats
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

// Allocations fails the test if do allocates more often than maxCount. The race
// detector makes pools drop what they hold, so under it nothing is counted.
func Allocations(t *testing.T, maxCount float64, do func()) {
	t.Helper()
	if info, _ := debug.ReadBuildInfo(); slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		t.Skip("allocations are counted without -race")
	}
	if got := testing.AllocsPerRun(200, do); got > maxCount {
		t.Errorf("%v allocations, expected at most %v", got, maxCount)
	}
}
