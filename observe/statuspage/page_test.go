package statuspage_test

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/statuspage"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
	"github.com/grpclimit/grpclimit/registry"
)

type config = interceptor.ServerConfig

func tenant(name string) context.Context { return From("192.0.2.7", "tenant", name) }

func watched(t *testing.T, c config, policyText string) (*Limiter, *statuspage.Page) {
	page := statuspage.New()
	c.Observers, c.Key = []interceptor.Observer{page}, keyfunc.First(keyfunc.Public(keyfunc.Metadata("tenant")), keyfunc.Metadata("key"))
	return NewLimiter(t, c, policyText), page
}

// fetch asks about a client, if one is given.
func fetch(page *statuspage.Page, target, client string) string {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodGet, target, nil)
	if client != "" {
		r = httptest.NewRequest(http.MethodPost, target, strings.NewReader(url.Values{"client": {client}}.Encode()))
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	}
	page.ServeHTTP(w, r)
	return w.Body.String()
}

type rates struct {
	Sent     float64 `json:"sent_per_second"`
	Refused  float64 `json:"refused_per_second"`
	Refusing bool
}

type client struct {
	Label, Override, Quota, Paste string
	From                          string `json:"quota_from"`
	Refusals                      int
	New                           bool
	rates
}

type limit struct {
	Name, Scope, Origin string
	Recent              struct{ Admitted, Refused int }
	Samples             []struct{ Refused int }
	MostRefused         []client `json:"most_refused"`
	AlsoRefused         []client `json:"also_refused"`
	MoreRefused         bool     `json:"more_refused"`
	rates
}

type limiter struct {
	Limits []limit
	Answer struct {
		Label   string
		Budgets []struct {
			Name, Quota string
			From        string `json:"quota_from"`
			Left        float64
			FullIn      float64 `json:"full_in_seconds"`
		}
		Elsewhere []struct{ Name string } `json:"counted_by_other_keys"`
	}
}

func read(t *testing.T, page *statuspage.Page, client string) limiter {
	var report struct{ Limiters []limiter }
	RequireNoError(t, json.Unmarshal([]byte(fetch(page, "/?format=json", client)), &report))
	return report.Limiters[0]
}

// send makes calls at a steady rate, and returns how many passed.
func send(ctx context.Context, l *Limiter, perSecond int, length time.Duration) (passed int) {
	for range perSecond * int(length/time.Second) {
		passed += l.Passes(ctx, Unary, 1)
		time.Sleep(time.Second / time.Duration(perSecond))
	}
	return passed
}

func TestTheJSONKeepsItsFields(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, page := watched(t, config{}, ServerLimits(`{name: all, rate: 99/h, key: global}, {name: each, rate: 2/h, max_wait: 1ms, overrides: {"key:hunter3": {rate: 1/h}}}`))
		l.Expect(From("192.0.2.7", "key", "hunter2"), 10, 2)
		time.Sleep(6 * time.Second)
		l.Expect(From("192.0.2.8"), 3, 2)
		top, text := read(t, page, "").Limits[0], fetch(page, "/?format=json", "")
		Equal(t, "limit", fmt.Sprint(top.Name, top.Recent, top.Samples), "each{4 9} [{8} {1}]")
		Contains(t, text, `"time":`, `"sample_seconds":5`, `"client":false`, `"store":{"keys":2,"overflowed":0,"shared":false,"replicas":0,"nodes_down":0,"errors":0}`, `"reloads":0`,
			`"name":"each","scope":"server","origin":"policy","key":"client","unit":"calls","quota":"2/h, burst 2","per_method":false,"shadow":false,"overrides":{"key:#`,
			`"max_wait":"1ms"`, `"waiting":0,"in_flight":0`, `"shadow_refused":0,"key_missing":3`, `"most_refused":[{"label":"key:#f52fbd32b2b3b86f","refusals":8`, `"override":"{rate: 2/h, burst: 2}"`)
		Equal(t, "a secret is shown", strings.Contains(fetch(page, "/", "")+text, "hunter"), false)

		time.Sleep(6 * time.Minute)
		top = read(t, page, "").Limits[1]
		Equal(t, "samples, refusals and clients later", fmt.Sprint(len(top.Samples), top.Recent.Refused, len(top.MostRefused)), "60 0 0")
		RequireNoError(t, l.Close())
		synctest.Wait()
		Contains(t, fetch(page, "/", ""), "No limiter")
	})
}

func TestWhatIsOfferedWorksAtTheEndOfAnyFile(t *testing.T) {
	for i, file := range []string{
		"server:\n  limits:\n    - name: each\n      rate: 10/s\n",
		"server:\r\n  limits:\r\n    - name: each\r\n      rate: 10/s",
		"{server: {limits: [{name: each, rate: 10/s, burst: 90, overrides: {'tenant:b&b 東京': {rate: 0/s}}}]}}",
		`{"server": {"limits": [{"name": "each", "rate": "10/s", "overrides": {"tenant:\ud83d\ude00": {"rate": "1/s"}}}]}}`,
		"overrides:\n- {limit: each, client: 'tenant:x', rate: 1/s}\nserver: {limits: {name: each, rate: 10/s, window: SLIDING}}\n...\n",
		"---\nserver: {limits: {name: each, rate: 600/m, window: CALENDAR}}\nshared: {name: each, rate: 1/s}\n---\n# the end",
	} {
		synctest.Test(t, func(t *testing.T) {
			l, page := watched(t, config{}, file)
			heavy := tenant("b&b 東京")
			for _, perSecond := range []int{50, 400} { // the second replaces the first
				send(heavy, l, perSecond, 40*time.Second)
				top := read(t, page, "").Limits[0]
				Equal(t, "refusing", top.Refusing && top.MostRefused[0].Refusing, true)
				Equal(t, "sent", int(top.MostRefused[0].Sent+0.5), perSecond)
				file += top.MostRefused[0].Paste
				l.Reload(file)
				Contains(t, read(t, page, "").Limits[0].MostRefused[0].From, "an override in the policy, until 2000-01-02 00:00")
				time.Sleep(time.Second)
				Equal(t, "passed under "+file, send(heavy, l, perSecond, 19*time.Second), perSecond*19)
				top = read(t, page, "").Limits[0]
				Equal(t, "afterwards", top.MostRefused[0].rates, rates{Sent: float64(perSecond)})
				Equal(t, "the tag is shown", top.Refusing || strings.Contains(fetch(page, "/", ""), ">refusing<"), false)
			}
			if i > 0 { // a day takes seconds, even on a fake clock
				return
			}
			others := l.Passes(tenant("other"), Unary, 700)
			time.Sleep(25 * time.Hour)
			Equal(t, "a day later it has no more than others", l.Passes(heavy, Unary, 700) <= others && others < 700, true)
		})
	}
}

func TestAnOfferKeepsAnAnnotationsKeyAndTellsNamesakesApart(t *testing.T) {
	const file = "{services: {test.v1.Echo: {limits: {name: x, rate: 1/h, key: ip}}}, methods: {test.v1.Echo/Other: {limits: {name: x, max_in_flight: 0}}}}"
	l, page := watched(t, config{Services: []string{"test.v1.Annotated"}}, file)
	l.Passes(tenant("acme"), testv1.Annotated_Plain_FullMethodName, 500)
	l.Passes(tenant("acme"), Other, 2)
	l.Passes(tenant("acme"), Unary, 9)
	pasted, lists := file, ""
	for _, limit := range read(t, page, "").Limits {
		for _, c := range limit.MostRefused {
			pasted, lists = pasted+c.Paste, lists+fmt.Sprintln(limit.Scope, limit.Origin, c.Label, c.Refusals > 0)
		}
	}
	Contains(t, lists, "test.v1.Echo policy ip:192.0.2.7 true\n", "test.v1.Echo/Other policy tenant:acme true\n", "annotation")
	Equal(t, "lists", strings.Count(lists, "\n"), 3)
	l.Reload(pasted)
	l.Expect(tenant("acme"), 1, 1)
	RequireNoError(t, l.Call(tenant("acme"), Other))
	RequireNoError(t, l.Call(tenant("acme"), testv1.Annotated_Plain_FullMethodName))
	Equal(t, "limits from the policy", strings.Count(fetch(page, "/?format=json", ""), `"origin":"policy"`), 2)
}

func TestAnOfferEndsInWhatWasThereBefore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		file := ServerLimits("{name: each, rate: 5/s}") + "\noverrides: [{limit: each, client: 'tenant:contract', rate: 20/s}, {limit: each, client: 'tenant:abuser', rate: 0/s}]"
		l, page := watched(t, config{}, file)
		expect := func(contract, abuser int) {
			time.Sleep(2 * time.Hour)
			l.Expect(tenant("contract"), 25, contract)
			l.Expect(tenant("abuser"), 25, abuser)
		}
		expect(20, 0)
		for _, c := range read(t, page, "").Limits[0].MostRefused {
			file += c.Paste
		}
		l.Reload(file)
		expect(25, 25)
		time.Sleep(24 * time.Hour)
		expect(20, 0)
		_, pasted, _ := strings.Cut(file, "\n---")
		l.Reload(ServerLimits("{name: renamed, rate: 5/s}") + "\n---" + pasted) // they have ended
		expect(5, 5)
	})
}

func TestAnOfferForAConcurrencyLimitCoversTheDemandAndOutlivesItsShadow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const file = "server: {limits: {name: overload, max_in_flight: 2, shadow: %v}}"
		l, page := watched(t, config{ShedOverload: true}, fmt.Sprintf(file, true))
		load := func() int64 {
			var calls sync.WaitGroup
			var refused atomic.Int64
			for range 100 {
				calls.Go(func() {
					if l.Handle(tenant("a"), Unary, nil, func(context.Context) { time.Sleep(2 * time.Second) }) != nil {
						refused.Add(1)
					}
				})
				time.Sleep(110 * time.Millisecond)
			}
			calls.Wait()
			return refused.Load()
		}
		load()
		l.Reload(fmt.Sprintf(file, false) + read(t, page, "").Limits[0].MostRefused[0].Paste)
		Equal(t, "refused", load(), 0)
	})
}

func TestAskingAboutOneClient(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, page := watched(t, config{
			Tier: func(context.Context) string { return "pro" },
			Quota: func(ctx context.Context, name string) *grpclimitv1.Quota {
				if name == "month" && len(metadata.ValueFromIncomingContext(ctx, "key")) > 0 {
					return &grpclimitv1.Quota{Rate: "77/month"}
				}
				return nil
			},
		}, ServerLimits("{name: each, rate: 1/m, tiers: {pro: {rate: 6/m}}}, {name: month, rate: 9/month, window: CALENDAR}, {name: concurrency, max_in_flight: 3}, "+
			"{name: ip, rate: 50/m, key: ip, overrides: {'ip:192.0.0.0/8': {rate: unlimited}}}, {name: all, rate: 100/m, key: global}"))
		customer := From("192.0.2.7", "key", "hunter2")
		l.Expect(customer, 2, 2)
		l.Expect(tenant("東京"), 1, 1)
		grant, err := l.Admit(customer, Unary, nil)
		RequireNoError(t, err)
		defer grant.Done(nil)
		for _, question := range []string{"key:hunter2", " hunter2\n", "key:#f52fbd32b2b3b86f"} {
			Equal(t, "the answer to "+question, fmt.Sprint(read(t, page, question).Answer), "{key:#f52fbd32b2b3b86f [{each 6/m, burst 6 tier pro 3 30} "+
				"{month 77/month, by the calendar in UTC the application 74 2.6784e+06} {concurrency 3 in flight the policy 2 0} {all 100/m, burst 100 the policy 96 2.4}] [{ip}]}")
		}
		Contains(t, fetch(page, "/", "192.0.2.7"), "<bdi>ip:192.0.2.7</bdi>", "unlimited", "an override in the limit")
		Contains(t, fetch(page, "/", "東京"), "<bdi>tenant:東京</bdi>", "5 of 6")
		for _, question := range []string{"hunter2", "key:hunter2", "hunter9", "tenant:hunter9", "ip:hunter9", "hunter9:x", "key:#hunter9"} {
			Equal(t, "the reply repeats "+question, strings.Contains(fetch(page, "/", question)+fetch(page, "/?format=json", question), "hunter"), false)
		}
		Contains(t, fetch(page, "/?client=hunter2", ""), "URLs are logged")
		l.Expect(customer, 9, 3) // asking spent nothing
	})
}

func TestAShadowLimitShowsWhomItWouldNewlyRefuse(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, page := watched(t, config{}, ServerLimits("{name: now, rate: 20/s, burst: 1}, {name: next, rate: 10/s, burst: 1, shadow: true}"))
		var clients sync.WaitGroup
		for name, perSecond := range map[string]int{"heavy": 40, "middling": 20, "light": 10} {
			clients.Go(func() { send(tenant(name), l, perSecond, 20*time.Second) })
		}
		clients.Wait()
		next := read(t, page, "").Limits[1].MostRefused
		Equal(t, "new", fmt.Sprint(len(next), next[0].Label, next[0].New, next[1].Label, next[1].New), "2tenant:heavyfalsetenant:middlingtrue")
		Contains(t, fetch(page, "/", ""), "would have refused <b>40%</b> of the calls admitted in the last 20 s")

		l.Reload("shadow: true\n" + ServerLimits("{name: now, rate: 20/s, burst: 1}"))
		time.Sleep(time.Millisecond)
		send(tenant("heavy"), l, 40, 20*time.Second)
		Contains(t, fetch(page, "/", ""), "would have refused <b>50%</b>")
	})
}

func TestAHeavyClientIsFoundAmongLightOnesInBoundedMemory(t *testing.T) {
	for _, light := range []int{3000, 100_000} {
		store, err := registry.New(registry.Config{MaxKeys: 1})
		RequireNoError(t, err)
		l, page := watched(t, config{Store: store}, ServerLimits("{rate: 0/s}"))
		before := LiveHeap()
		for i := range 100_000 {
			if i%400 == 0 {
				_ = l.Call(tenant("acme"), Unary)
			}
			_ = l.Call(tenant(strconv.Itoa(i%light)), Unary)
		}
		if grown := LiveHeap() - before; grown > 200_000 {
			t.Errorf("the heap grew by %d bytes", grown)
		}
		top := read(t, page, "").Limits[0]
		Equal(t, "most refused", fmt.Sprint(top.MostRefused[0].Label, len(top.MostRefused), len(top.AlsoRefused), top.MoreRefused), "tenant:acme10 118 true")
		Contains(t, fetch(page, "/", ""), "118 more, and others")
	}
}

func TestACallThatIsDecidedAnewIsSentOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, page := watched(t, config{}, ServerLimits("{rate: 1/m, shadow: true}"))
		for range 9 {
			first, err := l.Admit(tenant("acme"), Unary, &testv1.Message{})
			RequireNoError(t, err)
			second, err := first.Readmit(tenant("acme"), Unary, &testv1.Message{})
			RequireNoError(t, err)
			second.Done(nil)
		}
		limit := read(t, page, "").Limits[0]
		Equal(t, "sent, and the client's refusals", fmt.Sprint(limit.Sent, limit.MostRefused[0].Refusals), "9 8")
	})
}

func TestOverloadIsShown(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, page := watched(t, config{}, "server: {priority: LOW, limits: {adaptive: true, max_in_flight: 1}}")
		var calls sync.WaitGroup
		defer calls.Wait()
		for range 40 {
			calls.Go(func() { _ = l.Handle(tenant("a"), Unary, nil, func(context.Context) { time.Sleep(time.Millisecond) }) })
			synctest.Wait()
		}
		Contains(t, fetch(page, "/", ""), "Limited to 1 in flight now", "0 high, 0 normal, 25 low", "Now: 1 in flight, 14 waiting")
	})
}

func TestCallersTextStaysShortAndInert(t *testing.T) {
	l, page := watched(t, config{}, ServerLimits("{rate: 0/s}"))
	Refusal(t, l.Call(tenant("<img>\n\u202eé"+strings.Repeat("x", 1<<20)), Unary))
	html := fetch(page, "/", "")
	Contains(t, html, "<bdi>tenant:%3Cimg%3E%0A%E2%80%AEéxxx")
	Equal(t, "markup got through", strings.Contains(html, "<img") || len(html) > 15_000, false)
}

func TestThePageIsReadOnly(t *testing.T) {
	for _, method := range []string{http.MethodPost, http.MethodPut, http.MethodDelete} {
		w := httptest.NewRecorder()
		statuspage.New().ServeHTTP(w, httptest.NewRequest(method, "/", nil))
		Equal(t, "status", w.Code, http.StatusMethodNotAllowed)
	}
}

// wrapped is a user's observer that is also the page.
type wrapped struct {
	*statuspage.Page
	events *Events
}

func (w wrapped) Observe(event interceptor.Event) { w.events.Observe(event) }

func TestAnObserverThatEmbedsThePageHearsEverything(t *testing.T) {
	w := wrapped{statuspage.New(), &Events{}}
	NewLimiter(t, config{Observers: []interceptor.Observer{w}}, ServerLimits("{rate: 3/h}")).Expect(tenant("a"), 4, 3)
	Equal(t, "admitted", fmt.Sprint(len(w.events.With(interceptor.Admitted)), read(t, w.Page, "").Limits[0].Recent), "3 {3 1}")
}
