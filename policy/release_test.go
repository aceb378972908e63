package policy_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/protobuf/encoding/prototext"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func TestLoad_Release32d75ae_ReadsEveryField(t *testing.T) {
	expected := &grpclimitv1.Policy{}
	RequireNoError(t, prototext.Unmarshal([]byte(`
		server {
			limits {name: "per-client" rate: "2/h"
				overrides {key: "ip:10.0.0.0/8" value {rate: "4/h"}} overrides {key: "ip:10.1.0.0/16" value {rate: "5/h"}}}
			limits {name: "database" adaptive: true max_in_flight: 500 max_wait: "50ms"}
			limits {name: "global" rate: "5000/s" key: "global" fair: true}}
		services {key: "test.v1.Echo" value {priority: HIGH
			limits {name: "monthly" rate: "100000/month" window: CALENDAR time_zone: "Europe/Berlin"}
			limits {name: "recent" rate: "60/m" window: SLIDING}
			limits {name: "fleet" max_in_flight: 5 across_replicas: true tiers {key: "pro" value {max_in_flight: 50}}}}}
		methods {key: "test.v1.Echo/Bidi" value {priority: LOW
			limits {name: "responses" rate: "100/s" unit: RESPONSE_MESSAGES}
			limits {name: "download" rate: "1MiB/s" unit: RESPONSE_BYTES}}}
		methods {key: "test.v1.Echo/Other" value {priority: NORMAL skip: "per-client"
			limits {name: "logins" rate: "3/10m" key: "metadata:account" ignore_case: true}}}
		overrides {limit: "per-client" client: "ip:192.0.2.7" rate: "6/h" burst: 7}
		overrides {limit: "fleet" scope: "test.v1.Echo" client: "ip:192.0.2.7" max_in_flight: 9}
		overrides {limit: "per-client" client: "ip:192.0.2.7" rate: "9/h" until: "2027-01-03T09:00:00Z"}`), expected))
	got, err := policy.Load("testdata/32d75ae.yaml")
	RequireNoError(t, err)
	samePolicy(t, got, expected)
}

func TestLoad_Release32d75ae_EnforcesTheSameLimits(t *testing.T) {
	until := time.Date(2027, time.January, 3, 9, 0, 0, 0, time.UTC)
	for offset, expectedBurst := range map[time.Duration]int{-time.Hour: 9, time.Hour: 7} {
		synctest.Test(t, func(t *testing.T) {
			time.Sleep(time.Until(until.Add(offset))) // the fake clock starts in 2000
			p, err := policy.Load("testdata/32d75ae.yaml")
			RequireNoError(t, err)
			l := NewLimiter(t, interceptor.ServerConfig{Policy: p, Tier: func(context.Context) string { return "" }}, "")
			l.Expect(From("192.0.2.7"), 20, expectedBurst)
			l.Expect(From("192.0.2.8"), 20, 2)
			l.Expect(From("10.2.0.1"), 20, 4)
			l.Expect(From("10.1.0.1"), 20, 5)
			Equal(t, "logins of Alice", l.Passes(From("192.0.2.9", "account", "Alice"), Other, 2), 2)
			Equal(t, "logins of ALICE", l.Passes(From("192.0.2.9", "account", "ALICE"), Other, 2), 1)
		})
	}
}
