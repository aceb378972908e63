// Package statuspage follows an incident from the first refusal to the fix: which
// limit refuses whom and how often, what one client has left, and the text that
// gives it more.
//
// The page is read-only and loads nothing from elsewhere. It shows addresses and
// tenant names and has no authentication, so mount it on an admin port.
package statuspage

import (
	"bytes"
	"context"
	"encoding/json"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/grpclimit/grpclimit/interceptor"
	"github.com/grpclimit/grpclimit/internal/observation"
)

// maxRequestBytes leaves room for the longest label, percent-encoded.
const maxRequestBytes = 256 << 10

type hook = observation.Hook

// Page is an observer for the Observers of one or more limiters, and the
// http.Handler that shows them. Add ?format=json for the same data as JSON.
type Page struct {
	hook

	mu       sync.Mutex
	limiters []*history
}

// New returns a page with no limiter yet.
func New() *Page {
	p := &Page{}
	p.hook = observation.NewHook(p, observation.ObserverOptions{Attach: p.attach, TracksClients: true})
	return p
}

// Observe makes the page an interceptor.Observer. It reads what it shows from the limiter.
func (p *Page) Observe(interceptor.Event) {}

// attach follows a limiter until it is closed.
func (p *Page) attach(ctx context.Context, view observation.View) {
	h := newHistory(view)
	p.mu.Lock()
	p.limiters = append(p.limiters, h)
	p.mu.Unlock()
	go func() {
		ticker := time.NewTicker(sampleInterval)
		defer ticker.Stop()
		for ctx.Err() == nil {
			select {
			case <-ticker.C:
				h.sample()
			case <-ctx.Done():
			}
		}
		p.mu.Lock()
		defer p.mu.Unlock()
		p.limiters = slices.DeleteFunc(p.limiters, func(other *history) bool { return other == h })
	}()
}

// ServeHTTP answers at any path. A POST of the form field "client" asks about one
// client and changes nothing: it is a POST so that a credential reaches no URL.
func (p *Page) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	r.Body = http.MaxBytesReader(w, r.Body, maxRequestBytes)
	question := strings.TrimSpace(r.PostFormValue("client"))
	switch asks := r.Method == http.MethodPost && r.PostForm.Has("client"); {
	case !asks && r.Method != http.MethodGet && r.Method != http.MethodHead:
		w.Header().Set("Allow", "GET, HEAD, POST")
		http.Error(w, `the status page is read-only: a POST takes only the form field "client", of up to 64 KiB`, http.StatusMethodNotAllowed)
		return
	case r.URL.Query().Has("client"):
		http.Error(w, "send client in the body of a POST, since URLs are logged", http.StatusBadRequest)
		return
	}
	var body bytes.Buffer
	var err error
	if data := p.report(r.Context(), question); r.URL.Query().Get("format") == "json" || strings.HasPrefix(r.Header.Get("Accept"), "application/json") {
		w.Header().Set("Content-Type", "application/json")
		err = json.NewEncoder(&body).Encode(data)
	} else {
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		err = pageTemplate.Execute(&body, data)
	}
	if err != nil {
		http.Error(w, err.Error(), http.StatusInternalServerError)
		return
	}
	w.Header().Set("Content-Security-Policy", contentPolicy)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Cache-Control", "no-store")
	_, _ = body.WriteTo(w) // the reader has gone
}
