package redisstore_test

import (
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

// kindsFixture is a kinds.json: what a release stored for each kind of limit, and
// the results that the same release gave when it read that.
type kindsFixture struct {
	Strings    map[string][]byte
	SortedSets map[string][]redis.Z
	// Results is indexed by one of readOffsets, and then by the name of a case.
	Results map[string]map[string]string
}

// writeTime is Redis's time when the last value of a fixture is written.
var writeTime = time.Date(2027, time.January, 13, 12, 0, 0, 0, time.UTC)

// readOffsets are the times after writeTime at which a fixture is read.
var readOffsets = []time.Duration{
	time.Second,                   // nothing has expired
	9 * time.Second,               // the permits have expired
	11*time.Hour + 30*time.Minute, // the day has ended in Berlin, but not in UTC
	20 * time.Hour,                // the older entry of a one-day sliding window has expired
	80 * 24 * time.Hour,           // the carryover has expired, and token buckets have partly refilled
}

// fakeRedisClock is a go-redis hook that stops the clock of Lua scripts at a chosen
// time. It also drops their expiry times, which Redis would apply by its real clock.
// So the stored bytes are read unmodified, and no result depends on the date.
type fakeRedisClock struct{ unixSeconds atomic.Int64 }

const fakeClockPrelude = `local realRedis = redis
local redis = setmetatable({call = function(command, ...)
  if command == 'TIME' then return {%d, 0} end
  if command == 'PEXPIRE' then return 1 end
  if command == 'SET' and select(3, ...) == 'PXAT' then return realRedis.call(command, (...), (select(2, ...))) end
  return realRedis.call(command, ...)
end}, {__index = realRedis})
`

func (c *fakeRedisClock) setOffset(offset time.Duration) {
	c.unixSeconds.Store(writeTime.Add(offset).Unix())
}

// ProcessHook rewrites only EVAL. Redis never loads the original script, so each
// EVALSHA fails with NOSCRIPT and the store sends EVAL.
func (c *fakeRedisClock) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if args := cmd.Args(); cmd.Name() == "eval" {
			args[1] = fmt.Sprintf(fakeClockPrelude, c.unixSeconds.Load()) + args[1].(string)
		}
		return next(ctx, cmd)
	}
}

func (*fakeRedisClock) DialHook(next redis.DialHook) redis.DialHook { return next }

func (*fakeRedisClock) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

// kindsReplica is a limiter under a kinds.yaml, on an empty Redis with a fake clock.
type kindsReplica struct {
	*Limiter
	t      *testing.T
	server *redistest.Server
	clock  fakeRedisClock
}

func startKindsReplica(t *testing.T, directory string) *kindsReplica {
	r := &kindsReplica{t: t, server: redistest.Start(t, "")}
	r.clock.setOffset(0)
	client := connect(t, r.server.Addr)
	client.AddHook(&r.clock)
	p, err := policy.Load(filepath.Join(directory, "kinds.yaml"))
	RequireNoError(t, err)
	getMetadata := func(ctx context.Context, name string) string {
		return strings.Join(metadata.ValueFromIncomingContext(ctx, name), "")
	}
	r.Limiter = NewLimiter(t, interceptor.ServerConfig{
		Store:  newStore(t, client, redisstore.Config{Namespace: "shop", Timeout: time.Minute}),
		Policy: p, AllowUnknownNames: true, Key: keyfunc.Public(keyfunc.Metadata("tenant")),
		Tier: func(ctx context.Context) string { return getMetadata(ctx, "plan") },
		Quota: func(ctx context.Context, _ string) *grpclimitv1.Quota {
			if rate := getMetadata(ctx, "rate"); rate != "" {
				return &grpclimitv1.Quota{Rate: rate}
			}
			return nil
		},
	}, "")
	return r
}

// kindCase is one bucket of a fixture. Stored key names are derived from its
// fields, so they must never change.
type kindCase struct {
	name, method, limit, label string
	ctx                        context.Context
	isPreflight                bool
}

func newTenantContext(tenant string, pairs ...string) context.Context {
	return From("192.0.2.7", append([]string{"tenant", tenant}, pairs...)...)
}

var kindCases = []kindCase{
	{"token bucket", "Tokens", "tokens", "tenant:plain", newTenantContext("plain"), false},
	{"preflight", "Tokens", "tokens", "tenant:plain", newTenantContext("plain"), true},
	{"carryover", "Tokens", "tokens", "tenant:downgraded", newTenantContext("downgraded", "plan", "pro"), false},
	{"dynamic quota", "Tokens", "tokens", "tenant:dynamic", newTenantContext("dynamic", "rate", "17/100d"), false},
	{"policy override", "Tokens", "tokens", "tenant:overridden", newTenantContext("overridden"), false},
	{"network override", "Tokens", "tokens", "ip:10.1.2.3", From("10.1.2.3"), false},
	{"ignore_case", "Account", "account", "account:ALICE", From("192.0.2.7", "account", "Alice"), false},
	{"calendar window", "Calendar", "calendar", "tenant:plain", newTenantContext("plain"), false},
	{"calendar window, tier", "Calendar", "calendar", "tenant:pro", newTenantContext("pro", "plan", "pro"), false},
	{"calendar window, dynamic quota", "Calendar", "calendar", "tenant:dynamic", newTenantContext("dynamic", "rate", "17/d"), false},
	{"sliding window", "Sliding", "sliding", "tenant:plain", newTenantContext("plain"), false},
	{"sliding window, tier", "Sliding", "sliding", "tenant:pro", newTenantContext("pro", "plan", "pro"), false},
	{"permits", "Permits", "permits", "tenant:plain", newTenantContext("plain"), false},
	{"permits, tier", "Permits", "permits", "tenant:pro", newTenantContext("pro", "plan", "pro"), false},
	{"response messages", "Responses", "responses", "tenant:plain", newTenantContext("plain"), false},
}

var budgetLimits = []string{"token-budget", "calendar-budget", "sliding-budget"}

// admitCalls makes up to maxCalls calls, and returns the number admitted before the first
// refusal. Each sends one response, and holds its permit until the test ends.
func (r *kindsReplica) admitCalls(c kindCase, maxCalls int) (admitted int) {
	admit := r.Admit
	if c.isPreflight {
		admit = r.AdmitPreflight
	}
	for ; admitted < maxCalls; admitted++ {
		grant, err := admit(c.ctx, "/kinds.Test/"+c.method, &message{})
		if err != nil {
			Refusal(r.t, err)
			break
		}
		r.t.Cleanup(func() { grant.Done(nil) })
		RequireNoError(r.t, grant.Sending(&message{}))
	}
	return admitted
}

// spendBudgets admits a call of the tenant "reset", and applies spend to each of budgetLimits.
func (r *kindsReplica) spendBudgets(spend func(context.Context, string, int) error, tokens int) *interceptor.Grant {
	grant, err := r.Admit(newTenantContext("reset"), "/kinds.Test/Budgets", &message{})
	RequireNoError(r.t, err)
	for _, limit := range budgetLimits {
		RequireNoError(r.t, spend(grant.Context(), limit, tokens))
	}
	return grant
}

func (r *kindsReplica) formatBalance(limit, label string) string {
	balances, err := r.Peek(r.t.Context(), limit, label)
	RequireNoError(r.t, err)
	b := balances[0]
	return fmt.Sprintf("%.2f of %d, full in %v", b.Tokens, b.Burst, b.FullIn.Round(time.Second))
}

// writeState makes the calls whose state a fixture holds.
func (r *kindsReplica) writeState() {
	r.clock.setOffset(-6 * time.Hour)
	r.spendBudgets(interceptor.Charge, 60).Done(nil)
	for _, c := range kindCases {
		if c.method != "Permits" {
			Equal(r.t, c.name, r.admitCalls(c, 3), 3)
		}
	}
	r.clock.setOffset(0)
	Equal(r.t, "fair", r.admitCalls(kindCase{method: "Fair", ctx: newTenantContext("plain")}, 3), 3)
	for _, c := range kindCases {
		Equal(r.t, c.name, r.admitCalls(c, 2), 2)
	}
	// The tenant spends 30 under a burst of 40. A call under a burst of 10 then stores the carryover.
	r.admitCalls(kindCase{method: "Tokens", ctx: newTenantContext("downgraded", "plan", "pro")}, 25)
	r.admitCalls(kindCase{method: "Tokens", ctx: newTenantContext("downgraded")}, 1)
	for _, limit := range budgetLimits {
		RequireNoError(r.t, r.Reset(r.t.Context(), limit, "tenant:reset"))
	}
	r.spendBudgets(interceptor.Charge, 25).Done(nil)
}

// readState loads fixture into Redis, and returns each case's result at offset after writeTime.
func (r *kindsReplica) readState(fixture kindsFixture, offset time.Duration) map[string]string {
	// This reservation precedes the fixture's Reset, so the stored reset time must void its refund.
	r.clock.setOffset(-time.Minute)
	reserving := r.spendBudgets(interceptor.Reserve, 10)
	r.server.Do("flushall")
	for key, value := range fixture.Strings {
		r.server.Do("set", key, value)
	}
	for key, members := range fixture.SortedSets {
		RequireNoError(r.t, r.server.Admin.ZAdd(r.t.Context(), key, members...).Err())
	}
	r.clock.setOffset(offset)
	reserving.Done(nil)

	// How many calls a fair limit admits also depends on in-process state, so only its balance is pinned.
	results := map[string]string{"fair": r.formatBalance("fair", "")}
	for _, limit := range budgetLimits {
		results[limit+" after Reset"] = r.formatBalance(limit, "tenant:reset")
	}
	for _, c := range kindCases {
		if !c.isPreflight { // Peek does not show a preflight's bucket
			results[c.name] = r.formatBalance(c.limit, c.label) + "; "
		}
		results[c.name] += fmt.Sprint("admitted ", r.admitCalls(c, 100))
	}
	return results
}

func TestReleasedState_EveryKind_GivesTheRecordedResults(t *testing.T) {
	paths, err := filepath.Glob("testdata/*/kinds.json")
	RequireNoError(t, err)
	Equal(t, "there are fixtures", len(paths) > 0, true)
	for _, path := range paths {
		var fixture kindsFixture
		data, err := os.ReadFile(path)
		RequireNoError(t, err)
		RequireNoError(t, json.Unmarshal(data, &fixture))
		directory := filepath.Dir(path)
		for _, offset := range readOffsets {
			t.Run(fmt.Sprint(filepath.Base(directory), "/", offset), func(t *testing.T) {
				results, expected := startKindsReplica(t, directory).readState(fixture, offset), fixture.Results[offset.String()]
				Equal(t, "result count", len(results), len(expected))
				for _, name := range slices.Sorted(maps.Keys(expected)) {
					Equal(t, name, results[name], expected[name])
				}
			})
		}
	}
}

func TestRecordThisRelease_EveryKind(t *testing.T) {
	if *record == "" {
		t.Skip("this runs only with -record")
	}
	directory := filepath.Join("testdata", *record)
	fixture := kindsFixture{map[string][]byte{}, map[string][]redis.Z{}, map[string]map[string]string{}}
	writer := startKindsReplica(t, directory)
	writer.writeState()
	for _, key := range bucketKeys(t, writer.server) {
		if writer.server.Do("type", key) == "zset" {
			fixture.SortedSets[key] = writer.server.Admin.ZRangeWithScores(t.Context(), key, 0, -1).Val()
		} else {
			fixture.Strings[key] = []byte(writer.server.Do("get", key))
		}
	}
	for _, offset := range readOffsets {
		fixture.Results[offset.String()] = startKindsReplica(t, directory).readState(fixture, offset)
	}
	data, err := json.MarshalIndent(fixture, "", "  ")
	RequireNoError(t, err)
	RequireNoError(t, os.WriteFile(filepath.Join(directory, "kinds.json"), append(data, '\n'), 0o600))
}
