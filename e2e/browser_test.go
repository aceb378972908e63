package e2e

import (
	"context"
	"flag"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/redistest"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/statuspage"
	"github.com/grpclimit/grpclimit/policy"
	"github.com/grpclimit/grpclimit/registry/redisstore"
)

var pictures = flag.String("pictures", "", "save screenshots of the status page in this `folder`")

// browser is one tab of a Chromium that can reach only loopback.
type browser struct {
	t   *testing.T
	ctx context.Context
}

func newBrowser(t *testing.T) browser {
	names := []string{"chromium", "chromium-browser", "google-chrome"}
	installed := slices.IndexFunc(names, func(name string) bool { _, err := exec.LookPath(name); return err == nil })
	options := []chromedp.ExecAllocatorOption{
		chromedp.ExecPath(names[max(installed, 0)]), chromedp.WSURLReadTimeout(time.Minute),
		chromedp.Flag("host-resolver-rules", "MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0), // Chromium does not start as root otherwise
	}
	for _, name := range []string{"headless", "disable-gpu", "disable-quic", "no-first-run", "disable-background-networking", "disable-component-update", "disable-sync", "disable-dev-shm-usage"} {
		options = append(options, chromedp.Flag(name, true))
	}
	bounded, cancel := context.WithTimeout(context.Background(), 4*time.Minute)
	t.Cleanup(cancel)
	allocated, cancel := chromedp.NewExecAllocator(bounded, options...)
	t.Cleanup(cancel)
	ctx, cancel := chromedp.NewContext(allocated)
	t.Cleanup(cancel)
	return browser{t, ctx}
}

func (b browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	RequireNoError(b.t, chromedp.Do(b.ctx, steps...))
}

func (b browser) eval(expression string) string {
	b.t.Helper()
	text, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("String("+expression+")"))
	RequireNoError(b.t, err)
	return text
}

// await needs the page to update by itself.
func (b browser) await(expression string, parts ...string) {
	b.t.Helper()
	var text string
	defer func() { Contains(b.t, text, parts...) }()
	WaitUntil(b.t, expression, func() bool {
		text = b.eval(expression)
		return !slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(text, part) })
	})
}

func (b browser) photograph(name string) {
	if *pictures != "" {
		picture, err := chromedp.Run(b.ctx, chromedp.FullScreenshot(100))
		RequireNoError(b.t, err)
		RequireNoError(b.t, os.WriteFile(filepath.Join(*pictures, name), picture, 0o600))
	}
}

// replica serves a status page, and keeps all that was asked of it and all that it said.
type replica struct {
	*Limiter
	server     *httptest.Server
	mu         sync.Mutex
	urls, said strings.Builder
}

func newReplica(t *testing.T, redisAddr, policyPath string) *replica {
	client, page := redis.NewClient(&redis.Options{Addr: redisAddr}), statuspage.New()
	t.Cleanup(func() { client.Close() })
	shared, err := redisstore.New(client, redisstore.Config{Namespace: "e2e", Timeout: 5 * time.Second})
	RequireNoError(t, err)
	t.Cleanup(func() { shared.Close() })
	r := &replica{Limiter: NewLimiter(t, interceptor.ServerConfig{
		Key: keyfunc.First(keyfunc.Public(keyfunc.Metadata("tenant")), keyfunc.Metadata("x-api-key")), Store: shared, Observers: []interceptor.Observer{page},
	}, "")}
	RequireNoError(t, policy.Watch(t.Context(), policyPath, r.Update, r.ReportPolicyError))
	r.server = httptest.NewTestServer(t, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		recorded := httptest.NewRecorder()
		page.ServeHTTP(recorded, request)
		r.mu.Lock()
		defer r.mu.Unlock()
		fmt.Fprintln(&r.urls, request.URL)
		maps.Copy(w.Header(), recorded.Header())
		_, _ = io.Copy(io.MultiWriter(w, &r.said), recorded.Body)
	}))
	r.server.Start() // on loopback, for the browser
	return r
}

// keepCalling spreads a client's calls over the replicas, and counts those refused.
func keepCalling(t *testing.T, replicas []*replica, perSecond int, pair ...string) *atomic.Int64 {
	var refused atomic.Int64
	var calling sync.WaitGroup
	t.Cleanup(calling.Wait)
	calling.Go(func() {
		for i := 0; t.Context().Err() == nil; i++ {
			if replicas[i%len(replicas)].Call(From("192.0.2.7", pair...), Unary) != nil {
				refused.Add(1)
			}
			time.Sleep(time.Second / time.Duration(perSecond))
		}
	})
	return &refused
}

func TestAnIncidentFromTheFirstRefusalToTheFix(t *testing.T) {
	const flowStyle = "{server: {limits: [{name: per-tenant, rate: 20/s}, {name: per-tenant-next, rate: 5/s, shadow: true}, {name: capacity, max_in_flight: 500, key: global}]}}"
	path, redisAddr := filepath.Join(t.TempDir(), "policy.yaml"), redistest.Start(t, "").Addr
	RequireNoError(t, os.WriteFile(path, []byte(flowStyle), 0o600))
	replicas := []*replica{newReplica(t, redisAddr, path), newReplica(t, redisAddr, path)}
	refused := keepCalling(t, replicas, 50, "tenant", "acme")
	keepCalling(t, replicas, 12, "tenant", "東京支店")
	keepCalling(t, replicas, 2, "x-api-key", "hunter2")

	b := newBrowser(t)
	b.do(chromedp.EmulateViewport(1180, 500), chromedp.Navigate(replicas[0].server.URL+"/limits"))
	const firstLimit, answer = `document.querySelector(".limit").innerText`, `document.querySelector(".answer")?.innerText`
	b.await("document.body.innerText", "replicas: 2", "this replica's", "tenant:東京支店 newly refused", "tenant:acme refused already")
	b.await(firstLimit, "per-tenant fleet refusing", "tenant:acme", "20/s, burst 20", "/s sent", "UTC")

	b.do(chromedp.SendKeys("#client", "x-api-key:hunter2\n"))
	b.await(answer, "x-api-key:#f52fbd32b2b3b86f", "20/s, burst 20", "from the policy", "of 20")
	b.do(chromedp.Click(".limit .offer summary"), chromedp.Click(".limit .copy"))
	offered := b.eval("getSelection()")
	Contains(t, offered, `{limit: "per-tenant", client: "tenant:acme", rate: `)
	scrolled, clock := b.eval("(scrollTo(0, 150), scrollY)"), b.eval(`document.getElementById("when").innerText`)
	WaitUntil(t, "it updates", func() bool { return b.eval(`document.getElementById("when").innerText`) != clock })
	const viewState = `[scrollY, document.querySelector(".limit .offer details").open]`
	Equal(t, "the view state after an update", b.eval(viewState)+b.eval("getSelection()"), scrolled+",true"+offered)
	b.do(chromedp.Reload())
	b.await(answer, "x-api-key:#f52fbd32b2b3b86f")
	b.await(viewState, ",true")
	b.photograph("wide.png")

	RequireNoError(t, os.WriteFile(path, []byte(flowStyle+offered), 0o600))
	b.await(firstLimit, "per-tenant fleet\n", "an override in the policy", "last refusal")
	before := refused.Load()
	b.do(chromedp.Navigate(replicas[1].server.URL+"/limits"), chromedp.Click(".limit button.link"))
	b.await(answer, "tenant:acme", "an override in the policy, until", "0/s refused")
	Equal(t, "refusals since the fix", refused.Load()-before, 0)

	for _, tenant := range []string{"</pre></bdi><img src=/injected>\n", "\"'><script>document.title='x'</script>", strings.Repeat("x", 1<<20)} {
		replicas[1].Passes(From("192.0.2.7", "tenant", tenant), Unary, 60)
	}
	b.await(firstLimit, "tenant:%3C/pre%3E", "tenant:xxxx", "script")
	b.eval(`document.querySelectorAll("details").forEach((d) => d.open = true)`)
	for _, width := range []int64{320, 390, 768} {
		b.do(chromedp.EmulateViewport(width, 700))
		Equal(t, fmt.Sprint("it overflows at ", width), b.eval("document.documentElement.scrollWidth > innerWidth"), "false")
		b.photograph(fmt.Sprint(width, ".png"))
	}
	Equal(t, "markup", b.eval(`[document.title, document.images.length, document.scripts.length]`), "Rate limits,0,1")

	replicas[1].server.Close()
	b.await(`document.getElementById("stale").hidden`, "false")
	kept := b.eval("JSON.stringify([sessionStorage, localStorage, location.href])")
	for _, r := range replicas {
		r.mu.Lock()
		Equal(t, "other URLs", strings.NewReplacer("/limits\n", "", "/favicon.ico\n", "").Replace(r.urls.String()), "")
		Equal(t, "the credential got out", strings.Contains(r.said.String()+kept, "hunter2"), false)
		r.mu.Unlock()
	}
}
