package redisstore_test

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"flag"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/policy"
	"github.com/grpclimit/grpclimit/registry"
)

var record = flag.String("record", "", "write this release's state to the named folder of testdata")

// releasedState is what a release left in Redis, and how many more calls it
// went on to admit from each of the visitors.
type releasedState struct {
	Written time.Time
	Values  map[string][]byte
	Passes  map[string]int
}

type visitor struct {
	name, method string
	ctx          context.Context
	calls        int
}

// The stored key names are derived from these addresses and metadata values, so they must never change.
var visitors = []visitor{
	{"IPv4", Unary, From("192.0.2.7"), 3},
	{"IPv6", Unary, From("2001:db8:1:2::5"), 4},
	{"override", Unary, From("192.0.2.8", "tenant", "acme"), 5},
	{"override by fingerprint", Unary, From("192.0.2.8", "x-api-key", "hunter2"), 6},
	{"tier", Unary, From("192.0.2.8", "tenant", "b&b", "plan", "pro"), 7},
	{"before a downgrade", Unary, From("192.0.2.8", "tenant", "lapsed", "plan", "pro"), 30},
	{"after a downgrade", Unary, From("192.0.2.8", "tenant", "lapsed"), 1},
	{"field", Other, From("192.0.2.9"), 2},
	{"join, per method", testv1.Annotated_Plain_FullMethodName, From("192.0.2.10", "tenant", "t 1"), 3},
	{"debt", testv1.Annotated_Skipping_FullMethodName, From("192.0.2.11", "tenant", "heavy"), 2},
}

// visit returns how many of n calls pass. Each charges 30 rows where it can.
func (v visitor) visit(l *Limiter, n int) (passed int) {
	for range n {
		_ = l.Handle(v.ctx, v.method, &message{Account: &testv1.Account{Id: -42}}, func(ctx context.Context) {
			passed++
			_ = interceptor.Charge(ctx, "rows", 30)
		})
	}
	return passed
}

func releasedLimiter(t *testing.T, folder string, shared registry.Store) *Limiter {
	p, err := policy.Load(filepath.Join("testdata", folder, "policy.yaml"))
	RequireNoError(t, err)
	tenant := keyfunc.Public(keyfunc.Metadata("tenant"))
	return NewLimiter(t, interceptor.ServerConfig{
		Store: shared, Policy: p, Key: keyfunc.First(tenant, keyfunc.Metadata("x-api-key")),
		Keys: map[string]keyfunc.Func{"pair": keyfunc.Join(keyfunc.PeerIP(), tenant)},
		Tier: func(ctx context.Context) string {
			return strings.Join(metadata.ValueFromIncomingContext(ctx, "plan"), "")
		},
		Services: []string{"test.v1.Annotated"},
	}, "")
}

func passesOfVisitors(t *testing.T, l *Limiter) map[string]int {
	passes := map[string]int{}
	for _, v := range visitors {
		passes[v.name] = v.visit(l, 50)
	}
	passes["left globally"] = balance(t, l, "global", "")
	return passes
}

func TestWhatEachReleaseStoredOpensWhole(t *testing.T) {
	folders, err := os.ReadDir("testdata")
	RequireNoError(t, err)
	Equal(t, "there are releases", len(folders) > 0, true)
	for _, folder := range folders {
		var state releasedState
		data, err := os.ReadFile(filepath.Join("testdata", folder.Name(), "redis.json"))
		RequireNoError(t, err)
		RequireNoError(t, json.Unmarshal(data, &state))
		server, shared := startStore(t)
		age := float64(time.Since(state.Written).Microseconds())
		for key, value := range state.Values {
			// The times in a value are its first double and, if it has one, its sixth.
			for at := 0; at < len(value); at += 40 {
				binary.LittleEndian.PutUint64(value[at:], math.Float64bits(math.Float64frombits(binary.LittleEndian.Uint64(value[at:]))+age))
			}
			server.Do("set", key, value, "ex", 3600)
		}
		Equal(t, folder.Name(), fmt.Sprint(passesOfVisitors(t, releasedLimiter(t, folder.Name(), shared))), fmt.Sprint(state.Passes))
		Equal(t, "keys", len(bucketKeys(t, server)), len(state.Values))
	}
}

func TestRecordThisRelease(t *testing.T) {
	if *record == "" {
		t.Skip("this runs only with -record")
	}
	server, shared := startStore(t)
	l, state := releasedLimiter(t, *record, shared), releasedState{Values: map[string][]byte{}}
	for _, v := range visitors {
		v.visit(l, v.calls)
	}
	for _, key := range bucketKeys(t, server) {
		state.Values[key] = []byte(server.Do("get", key))
	}
	state.Written, state.Passes = time.Now().UTC(), passesOfVisitors(t, l)
	data, err := json.MarshalIndent(state, "", "  ")
	RequireNoError(t, err)
	RequireNoError(t, os.WriteFile(filepath.Join("testdata", *record, "redis.json"), append(data, '\n'), 0o600))
}
