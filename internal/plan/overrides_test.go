package plan_test

import (
	"fmt"
	"net/netip"
	"strings"
	"testing"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/plan"
	"github.com/grpclimit/grpclimit/internal/store"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// loadOverrides is loadLimit with the fields of top-level overrides. It skips those that are empty.
func (p *planner) loadOverrides(fields string, overrides ...string) *plan.Limit {
	p.t.Helper()
	var items []string
	for _, override := range overrides {
		if override != "" {
			items = append(items, "{limit: a, "+override+"}")
		}
	}
	return p.loadPolicy(ServerLimits("{name: a, "+fields+"}") + "\noverrides: [" + strings.Join(items, ", ") + "]").Limits[0]
}

// formatOverride returns the fields of an override that ends at a number of seconds after epoch, or never for zero.
func formatOverride(addresses string, burst, untilSeconds int) string {
	fields := fmt.Sprintf("client: 'ip:%s', burst: %d", addresses, burst)
	if untilSeconds > 0 {
		fields += ", until: " + epoch.Add(time.Duration(untilSeconds)*time.Second).Format(time.RFC3339)
	}
	return fields
}

func findOverride(l *plan.Limit, address string) *plan.Override {
	return l.FindOverride(key.OfAddress(netip.MustParseAddr(address)))
}

// formatTimeline returns each period as burst@seconds, with the current one in brackets. A period
// with no override has a burst of 0, and an unknown start is left out.
func formatTimeline(t *testing.T, current *plan.Override) string {
	if current == nil {
		return "none"
	}
	formatPeriod := func(p *store.OverridePeriod) string {
		text := "0"
		if p.Limit != nil {
			text = fmt.Sprint(p.Limit.Burst)
		}
		if !p.Start.IsZero() {
			text += fmt.Sprint("@", p.Start.Sub(epoch).Seconds())
		}
		return text
	}
	text := "[" + formatPeriod(&current.OverridePeriod) + "]"
	for p := current.Previous; p != nil; p = p.Previous {
		text = formatPeriod(p) + " " + text
	}
	for o := current; o.Next != nil; o = o.Next {
		Equal(t, "Successor", o.Successor, &o.Next.OverridePeriod)
		text += " " + formatPeriod(&o.Next.OverridePeriod)
	}
	return text
}

func TestFindOverride_SeveralLayersAndRanges_OrdersByPrecedence(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		limit := p.loadOverrides("rate: 1/s, overrides: {'ip:10.0.0.1': {burst: 6}, 'ip:10.0.0.0/24': {burst: 7}}",
			formatOverride("10.0.0.1", 3, 20), formatOverride("10.0.0.1", 2, 10),
			formatOverride("10.0.0.0/16", 4, 20), formatOverride("10.0.0.0/8", 5, 30))
		for address, expected := range map[string]string{
			"10.0.0.1":  "[2@0] 3@10 5@20 6@30",
			"10.0.0.2":  "[4@0] 5@20 7@30",
			"10.1.0.1":  "[5@0] 0@30",
			"192.0.2.1": "none",
		} {
			Equal(t, address, formatTimeline(t, findOverride(limit, address)), expected)
		}
		listBursts := func() string {
			bursts := map[string]int{}
			for label, quota := range limit.ListOverrides() {
				bursts[label] = quota.Bucket.Burst
			}
			return fmt.Sprint(bursts)
		}
		Equal(t, "overrides", listBursts(), "map[ip:10.0.0.0/16:4 ip:10.0.0.0/24:7 ip:10.0.0.0/8:5 ip:10.0.0.1:2]")
		time.Sleep(10*time.Second - 1)
		Equal(t, "before the first end", formatTimeline(t, findOverride(limit, "10.0.0.1")), "[2@0] 3@10 5@20 6@30")
		time.Sleep(time.Nanosecond)
		Equal(t, "at the first end", formatTimeline(t, findOverride(limit, "10.0.0.1")), "2@0 [3@10] 5@20 6@30")
		time.Sleep(time.Minute)
		Equal(t, "after every end", formatTimeline(t, findOverride(limit, "10.0.0.1")), "2@0 3@10 5@20 [6@30]")
		Equal(t, "overrides after every end", listBursts(), "map[ip:10.0.0.0/24:7 ip:10.0.0.1:6]")
	})
}

func TestFindOverride_AfterReloads_KeepsHistory(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		network := formatOverride("10.0.0.0/8", 2, 0)
		for _, step := range []struct {
			overrides []string
			expected  string
		}{
			{nil, "none"},
			{[]string{network}, "0 [2@1]"},
			{[]string{network}, "0 [2@1]"},
			{[]string{network, formatOverride("10.0.0.1", 3, 0)}, "0 2@1 [3@3]"},
			{[]string{network}, "0 2@1 3@3 [2@4]"},
			{nil, "0 2@1 3@3 2@4 [0@5]"},
			{nil, "0 2@1 3@3 2@4 [0@5]"},
		} {
			Equal(t, fmt.Sprint("after ", time.Since(epoch)), formatTimeline(t, findOverride(p.loadOverrides("rate: 1/s", step.overrides...), "10.0.0.1")), step.expected)
			time.Sleep(time.Second)
		}
	})
}

func TestFindOverride_ManyReloads_BoundsHistory(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		var limit *plan.Limit
		for burst := 1; burst <= 12; burst++ {
			time.Sleep(time.Second)
			limit = p.loadOverrides("rate: 1/s", formatOverride("10.0.0.1", burst, 100))
		}
		override := findOverride(limit, "10.0.0.1")
		Equal(t, "timeline", formatTimeline(t, override), "4@4 5@5 6@6 7@7 8@8 9@9 10@10 11@11 [12@12] 0@100")
		Equal(t, "Successor in the old plan", override.Previous.Successor, nil)
	})
}

func TestFindOverride_RemovedOverride_IsKeptForRefillTimeAndMaxHistory(t *testing.T) {
	// The limit refills in 20 s. The override is removed by the reload with index 0.
	for interval, lastIndex := range map[time.Duration]int{time.Second: 19, time.Hour: store.MaxHistory - 1} {
		runWithPlanner(t, func(t *testing.T, p *planner) {
			p.loadOverrides("rate: 1/s, burst: 20", formatOverride("10.0.0.1", 2, 0))
			for i := range lastIndex + 2 {
				time.Sleep(interval)
				limit := p.loadOverrides("rate: 1/s, burst: 20")
				Equal(t, fmt.Sprint("kept at reload ", i), findOverride(limit, "10.0.0.1") != nil, i <= lastIndex)
				Equal(t, fmt.Sprint("Varies at reload ", i), limit.Varies, i <= lastIndex)
				Equal(t, "listed overrides", len(limit.ListOverrides()), 0)
			}
		})
	}
}

func TestFindOverrideByLabel_TextOrAddress_FindsSameOverrideAsKey(t *testing.T) {
	p := newPlanner(t, plan.Compiler{})
	Equal(t, "no overrides", p.loadLimit("rate: 1/s").FindOverrideByLabel("tenant:acme", key.Key{}), nil)
	limit := p.loadLimit("rate: 1/s, key: 'metadata:tenant', overrides: {'tenant:acme': {burst: 2}, 'ip:10.0.0.0/8': {burst: 3}}")
	tenant := limit.Source.Finder.Find(From("10.0.0.1", "tenant", "acme"), nil)
	Equal(t, "by key", limit.FindOverride(tenant).Limit.Burst, 2)
	Equal(t, "by label", limit.FindOverrideByLabel(tenant.String(), key.Key{}).Limit.Burst, 2)
	Equal(t, "by fallback address", limit.FindOverrideByLabel("ip:10.0.0.1", key.OfIPv4([4]byte{10, 0, 0, 1})).Limit.Burst, 3)
}

func TestFindOverride_LabelHasSeveralSpellings_OrdersByEnd(t *testing.T) {
	runWithPlanner(t, func(t *testing.T, p *planner) {
		var overrides []string
		for i, spelling := range []string{"acme", "Acme", "ACME", "aCme", "acMe", "acmE"} {
			overrides = append(overrides, fmt.Sprintf("client: 'tenant:%s', burst: %d, until: 2000-01-01T00:00:%02dZ", spelling, i+1, []int{3, 1, 5, 2, 6, 4}[i]))
		}
		limit := p.loadOverrides("rate: 1/s, key: 'metadata:tenant', ignore_case: true", overrides...)
		tenant := limit.Source.Finder.Find(From("10.0.0.1", "tenant", "acme"), nil)
		Equal(t, "timeline", formatTimeline(t, limit.FindOverride(tenant)), "[2@0] 4@1 1@2 6@3 3@4 5@5 0@6")
	})
}

func TestCompile_OverrideOfNumericField_AcceptsOnlyNumbers(t *testing.T) {
	const format = "methods: {test.v1.Echo/Unary: {limits: [{rate: 1/s, key: 'field:account.id', overrides: {'account.id:%s': {burst: 2}}}]}}"
	p := newPlanner(t, plan.Compiler{})
	limit := p.loadPolicy(fmt.Sprintf(format, "7")).Limits[0]
	account := limit.Source.Finder.Find(t.Context(), &testv1.Message{Account: &testv1.Account{Id: 7}})
	Equal(t, "has an override", limit.FindOverride(account) != nil, true)
	_, err := p.Compile(Policy(t, fmt.Sprintf(format, "seven")))
	RequireErrorContains(t, err, "of type int64")
}
