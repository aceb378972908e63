package metrics_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/redis/go-redis/v9"
	"go.opentelemetry.io/otel/attribute"
	sdk "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/metrics"
	"github.com/grpclimit/grpclimit/registry"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

var alice = From("192.0.2.7", "user", "alice")

// metered returns observers, and a function that lists their series as
// "name attribute values=number".
func metered(t *testing.T) ([]interceptor.Observer, func() string) {
	reader := sdk.NewManualReader()
	observer, err := metrics.New(sdk.NewMeterProvider(sdk.WithReader(reader)), "api")
	RequireNoError(t, err)
	return []interceptor.Observer{observer}, func() string {
		var collected metricdata.ResourceMetrics
		RequireNoError(t, reader.Collect(context.Background(), &collected))
		var lines []string
		add := func(name string, attributes attribute.Set, number int64) {
			for _, a := range attributes.ToSlice() {
				name += " " + a.Value.AsString()
			}
			lines = append(lines, fmt.Sprintf("%s=%d\n", name, number))
		}
		for _, scope := range collected.ScopeMetrics {
			for _, m := range scope.Metrics {
				switch data := m.Data.(type) {
				case metricdata.Sum[int64]:
					for _, point := range data.DataPoints {
						add(m.Name, point.Attributes, point.Value)
					}
				case metricdata.Histogram[float64]:
					for _, point := range data.DataPoints {
						add(m.Name, point.Attributes, int64(point.Count))
					}
				}
			}
		}
		slices.Sort(lines)
		return strings.Join(lines, "")
	}
}

func TestSeriesAreBounded(t *testing.T) {
	observers, series := metered(t)
	l := NewLimiter(t, interceptor.ServerConfig{Key: keyfunc.Metadata("user"), Observers: observers}, ServerLimits("{rate: 1/h, per_method: true}"))
	for i := range 50_000 {
		l.Passes(From("192.0.2.7", "user", strconv.Itoa(i)), []string{Unary, Other}[i%2], 2)
	}
	Equal(t, "decision series", strings.Count(series(), "decisions"), 4)
	for i := range 1000 {
		l.Passes(alice, "/made.Up/"+strconv.Itoa(i), 1)
	}
	Equal(t, "with unknown methods", strings.Count(series(), "decisions"), 6)
	Contains(t, series(), "decisions server api refused test.v1.Echo/Other=25000\n", "decisions server api refused *=999\n", "keys.tracked api=50001\n")
}

func TestAServersMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const limits = "{name: pace, rate: 1/s, max_wait: 5s, key: 'metadata:absent'}, {name: open, max_in_flight: 9}"
		store, err := registry.New(registry.Config{MaxKeys: 1})
		RequireNoError(t, err)
		observers, series := metered(t)
		l := NewLimiter(t, interceptor.ServerConfig{Observers: observers, Store: store}, ServerLimits(limits))
		for range 3 {
			go func() {
				RequireNoError(t, l.Handle(alice, Unary, nil, func(context.Context) { time.Sleep(time.Millisecond) }))
			}()
		}
		synctest.Wait()
		l.Reload(ServerLimits(limits))
		Contains(t, series(), "calls.waiting pace api=2\n", "calls.in_flight open api=1\n")
		time.Sleep(3 * time.Second)
		l.Expect(From("192.0.2.8"), 1, 1)
		l.Expect(From("192.0.2.9"), 1, 1)
		slog.SetDefault(slog.New(slog.DiscardHandler))
		l.ReportPolicyError(fmt.Errorf("file: %w", l.Update(Policy(t, "server: {use: nothing}"))))
		l.ReportPolicyError(errors.New("no such file"))
		Contains(t, series(), "calls.waiting pace api=0\n", "calls.in_flight open api=0\n", "keys.overflowed api=1\n",
			"decisions pace api delayed test.v1.Echo/Unary=2\n", "wait.duration pace api test.v1.Echo/Unary=2\n",
			"keys.missing pace api test.v1.Echo/Unary=5\n", "reloads api applied=1\n", "reloads api rejected=2\n", "stale api=1\n")

		RequireNoError(t, l.Close())
		synctest.Wait()
		Equal(t, "reports after Close", strings.Contains(series(), "keys.tracked"), false)
	})
}

func TestAClientsMetrics(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		observers, series := metered(t)
		pacer, err := interceptor.NewClient(interceptor.ClientConfig{Quota: registry.Quota{Rate: 10}, FollowServer: true, Observers: observers})
		RequireNoError(t, err)
		defer pacer.Close()
		server := NewServer(&Echo{}, Build(t, interceptor.ServerConfig{}, ServerLimits("{rate: 1/s}")).ServerOptions()...)
		client := testv1.NewEchoClient(pacer.Wrap(Connect(t, server)))
		time.AfterFunc(500*time.Millisecond, func() { Contains(t, series(), "calls.waiting follow-server api=1\n") })
		for range 2 {
			_, err := client.Unary(t.Context(), &testv1.Message{})
			RequireNoError(t, err)
		}
		Contains(t, series(), "decisions quota api delayed test.v1.Echo/Unary=1\n", "wait.duration follow-server api test.v1.Echo/Unary=1\n")
	})
}

func TestASharedStoresMetrics(t *testing.T) {
	server := redistest.Start(t, "")
	client := redis.NewClient(&redis.Options{Addr: server.Addr})
	defer client.Close()
	store, err := redisstore.New(client, redisstore.Config{Namespace: "test", Timeout: time.Second})
	RequireNoError(t, err)
	defer store.Close()
	observers, series := metered(t)
	l := NewLimiter(t, interceptor.ServerConfig{Observers: observers, Store: store}, ServerLimits("{rate: 99/h}"))
	l.Expect(alice, 2, 2)
	server.Kill()
	l.Expect(alice, 5, 5)
	Contains(t, series(), "store.duration api=7\n", "store.fallbacks server api test.v1.Echo/Unary=5\n", "store.nodes_down api=1\n", "store.replicas api=1\n", "store.errors api=", "store.bypassed api lease=0\n")
	sum := 0
	for _, match := range regexp.MustCompile(`store.bypassed api (?:outage|timeout|error)=(\d+)`).FindAllStringSubmatch(series(), -1) {
		count, _ := strconv.Atoi(match[1])
		sum += count
	}
	Equal(t, "decisions that have a reason", sum, 5)
}

func TestManyMethodsStayWithinTheSDKsSeries(t *testing.T) {
	for name, limitsOf := range map[string]func(int) string{
		"three on the server": func(int) string { return "" },
		"three on each method": func(i int) string {
			return fmt.Sprintf("{name: a%d, rate: 9/h}, {name: b%[1]d, rate: 9/h}, {name: c%[1]d, rate: 9/h}", i)
		},
	} {
		t.Run(name, func(t *testing.T) {
			policy := ServerLimits("{name: a, rate: 1/h, per_method: true}, {name: b, rate: 999/h}, {name: c, rate: 999/h}") + "\nmethods:\n"
			for i := range 400 {
				policy += fmt.Sprintf("  api.Service/M%d: {limits: [%s]}\n", i, limitsOf(i))
			}
			observers, series := metered(t)
			l := NewLimiter(t, interceptor.ServerConfig{Observers: observers, AllowUnknownNames: true}, policy)
			for i := range 400 {
				l.Passes(alice, fmt.Sprint("/api.Service/M", i), 3)
			}
			sums := map[string]int{}
			for _, match := range regexp.MustCompile(`decisions a api (\w+) .*=(\d+)`).FindAllStringSubmatch(series(), -1) {
				count, _ := strconv.Atoi(match[2])
				sums[match[1]] += count
			}
			Equal(t, "the sums of limit a", fmt.Sprint(sums), "map[admitted:400 refused:800]")
			Equal(t, "under the SDK's limit", strings.Count(series(), "decisions") < 2000, true)
		})
	}
}

func TestAnAdaptiveLimitIsShownAndOutlivesAReload(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		observers, series := metered(t)
		l := NewLimiter(t, interceptor.ServerConfig{ShedOverload: true, Observers: observers}, "server: {priority: LOW}")
		Contains(t, series(), "calls.cap overload api=0\n")
		var calls sync.WaitGroup
		defer calls.Wait()
		workers := make(chan struct{}, 10)
		for i := range 3000 {
			calls.Go(func() {
				_ = l.Handle(alice, Unary, nil, func(context.Context) {
					workers <- struct{}{}
					time.Sleep(10 * time.Millisecond)
					<-workers
				})
			})
			time.Sleep([]time.Duration{2 * time.Millisecond, 400 * time.Microsecond}[min(i/500, 1)])
		}
		synctest.Wait()
		limitSeries := regexp.MustCompile(`calls.cap overload api=[1-9]\d?\n`).FindString(series())
		Equal(t, "there is a concurrency limit", limitSeries != "", true)
		Equal(t, "LOW calls were shed", regexp.MustCompile(`calls.shed overload api low=[1-9]`).MatchString(series()), true)
		l.Reload("server: {priority: HIGH}")
		Contains(t, series(), limitSeries, "calls.shed overload api high=0\n")
	})
}
