package main

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"net/url"
	"strings"
	"testing"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/observe/statuspage"
	"github.com/grpclimit/grpclimit/policy"
)

// canary is a credential that no error or output may contain.
const canary = "Zq7canary9Xw"

// canaryLabels are valid and invalid ways to write canary as a label.
var canaryLabels = []string{
	"x-api-key:" + canary, "X-Api-Key: " + canary, "x-api-kye:" + canary, "x-api-key:#" + canary, "x-api-key:" + canary + "#0123456789abcdef",
	canary, "7" + canary, canary + ":", canary + ":" + canary, "canary:canary", "Bearer " + canary,
	"ip:" + canary, "network:" + canary, "ip:192.0.2.7:" + canary + "/8", "ip:192.0.2.7/" + canary, "ip:fe80::1%" + canary + "/64",
	"ip:192.0.2.7+x-api-key:" + canary, "ip:" + canary + "+x-api-key:a", "x-api-key:a+" + canary + ":b", "account.id:" + canary,
}

var canaryKeys = []string{"client", "ip", "network", "metadata:x-api-key", "field:account.id", "joined"}

func computeFingerprint(value string) string {
	return fmt.Sprintf("#%.8x", sha256.Sum256([]byte(value)))
}

func checkNoCanary(t *testing.T, input string, output any) {
	t.Helper()
	if text := fmt.Sprintf("%+v", output); strings.Contains(strings.ToLower(text), "canary") {
		t.Errorf("the output for %q contains the credential: %.300s", input, text)
	}
}

func newCanaryLimiter(t *testing.T, policyText string) (*interceptor.Server, *statuspage.Page) {
	page, apiKey := statuspage.New(), keyfunc.Metadata("x-api-key")
	return Build(t, interceptor.ServerConfig{
		Key: apiKey, Keys: map[string]keyfunc.Func{"joined": keyfunc.Join(keyfunc.PeerIP(), apiKey)}, Observers: []interceptor.Observer{page},
	}, policyText), page
}

// renderPage returns the page as HTML and as JSON, after a lookup of label.
func renderPage(page *statuspage.Page, label string) string {
	response := httptest.NewRecorder()
	for _, target := range []string{"/", "/?format=json"} {
		request := httptest.NewRequest(http.MethodPost, target, strings.NewReader(url.Values{"client": {label}}.Encode()))
		request.Header.Set("Content-Type", "application/x-www-form-urlencoded")
		page.ServeHTTP(response, request)
	}
	return response.Body.String()
}

// checkPolicyOutputs passes a policy to Watch, the log, the status page and each command.
func checkPolicyOutputs(t *testing.T, descriptorPath, policyText string) {
	t.Helper()
	path := write(t, "policy.yaml", []byte(policyText))
	limiter, page := newCanaryLimiter(t, "")
	defer limiter.Close()
	var logOutput strings.Builder
	defer log.SetOutput(log.Writer())
	log.SetOutput(&logOutput) // the default slog logger writes here
	if err := policy.Watch(t.Context(), path, limiter.Update, nil); err != nil {
		checkNoCanary(t, policyText, err)
		limiter.ReportPolicyError(err)
		Contains(t, logOutput.String(), "policy.yaml")
		checkNoCanary(t, policyText, logOutput.String())
	}
	checkNoCanary(t, policyText, renderPage(page, ""))
	for _, args := range [][]string{{"check"}, {"explain"}, {"explain", "--json"}} {
		var output strings.Builder
		run(append(args, "--keys", "joined", "--ignore-annotations", "--policy", path, descriptorPath), &output, &output)
		checkNoCanary(t, policyText, output.String())
	}
}

func TestSecrets_OverrideLabel_IsRedacted(t *testing.T) {
	descriptorPath := shop(t)
	const limit = "server: {cost: 2, limits: {name: a, rate: 9/s, key: 'KEY'"
	for name, template := range map[string]string{
		"valid":                      limit + ", overrides: {LABEL: {rate: 5/s}}}}",
		"invalid rate":               limit + ", overrides: {LABEL: {rate: 500}}}}",
		"empty quota":                limit + ", overrides: {LABEL: {}}}}",
		"repeated":                   limit + ", overrides: {LABEL: {rate: 5/s}, LABEL: {rate: 6/s}}}}",
		"cost above burst":           limit + ", overrides: {LABEL: {rate: 1/s}}}}",
		"top-level":                  limit + "}}\noverrides: {limit: a, client: LABEL, rate: 5/s}",
		"top-level cost above burst": limit + "}}\noverrides: {limit: a, client: LABEL, rate: 1/s}",
		"top-level repeated":         limit + "}}\noverrides: [&o {limit: a, client: LABEL, rate: 5/s}, *o]",
	} {
		t.Run(name, func(t *testing.T) {
			for i, label := range canaryLabels {
				for _, keyName := range []string{"metadata:x-api-key", canaryKeys[i%len(canaryKeys)]} {
					checkPolicyOutputs(t, descriptorPath, strings.NewReplacer("KEY", keyName, "LABEL", "'"+label+"'").Replace(template))
				}
			}
		})
	}
}

func TestSecrets_MisplacedLabel_IsRedacted(t *testing.T) {
	descriptorPath := shop(t)
	for _, label := range canaryLabels {
		for _, template := range []string{
			"server:\n  limits:\n    - rate: 9/s\n      overrides:\n      LABEL: {rate: 5/s}",
			"overrides: {LABEL: {rate: 5/s}}",
			"{LABEL: {}, LABEL: {}}",
		} {
			checkPolicyOutputs(t, descriptorPath, strings.ReplaceAll(template, "LABEL", "'"+label+"'"))
		}
	}
	for _, template := range []string{
		"overrides: {limit: a, client:LABEL, rate: 5/s}",
		"overrides: {limit: LABEL, client: a, rate: 5/s}",
		"overrides:\n  - rate: 5/s\n      LABEL",
		"overrides: {until: LABEL}",
		"overrides: {burst: LABEL}",
		"shadow: LABEL",
		"methods: {2fa-token:" + canary + ": {}}",
		"server: {limits: {rate: 9/h, window: CALENDAR, time_zone: LABEL}}",
		"methods: {LABEL: {rate: 5/s}}",
		"services: {LABEL: {}}",
		"server: {use: LABEL, skip: LABEL}",
		"server: {limits: {rate: 9/s, key: LABEL}}",
		"server: {limits: {rate: 9/s, key: metadata:LABEL}}",
		"server: {limits: {rate: 9/s, unit: LABEL}}",
		"server: {limits: {rate: 9/s, tiers: {LABEL: {rate: 500}}}}",
		"server: {limits: {rate: 9/s, tiers: {LABEL: {}}}}",
		"server: {cost: 2, limits: {rate: 9/s, tiers: {LABEL: {rate: 1/s}}}}",
		"server: {limits: {rate: 9/s, key: metadata:x-api-key, tiers: {LABEL: {rate: 5/s}}}}",
		"overrides: {client: *" + canary + "}",
		"overrides: {client: !!int LABEL}",
		"overrides: {client: 'LABEL}",
	} {
		checkPolicyOutputs(t, descriptorPath, strings.ReplaceAll(template, "LABEL", canaryLabels[0]))
	}
}

func TestSecrets_PeekAndReset_RedactLabel(t *testing.T) {
	for _, keyName := range canaryKeys {
		limiter, page := newCanaryLimiter(t, ServerLimits("{name: a, rate: 9/s, key: '"+keyName+"'}"))
		for _, label := range canaryLabels {
			balances, err := limiter.Peek(t.Context(), "a", label)
			checkNoCanary(t, label, []any{balances, err, limiter.Reset(t.Context(), "a", label), renderPage(page, label)})
		}
		checkNoCanary(t, "swapped arguments", limiter.Reset(t.Context(), canaryLabels[0], "a"))
	}
}

func TestSecrets_RedactedLabel_MatchesKeyLabel(t *testing.T) {
	descriptorPath, fingerprint := shop(t), computeFingerprint(canary)
	for _, c := range []struct{ fields, label, expected string }{
		{"key: metadata:x-api-key", "X-Api-Key: " + canary, "x-api-key:" + fingerprint},
		{"key: metadata:x-api-key", "x-api-key:a+b:c", "x-api-key:" + computeFingerprint("a+b:c")},
		{"key: metadata:x-api-key, ignore_case: true", "x-api-key:" + canary, "x-api-key:" + computeFingerprint(strings.ToLower(canary))},
		{"key: metadata:id-bin", "id-bin:" + base64.StdEncoding.EncodeToString([]byte(canary)), "id-bin:" + fingerprint},
		{"key: field:account", "account:" + canary, "account:" + fingerprint},
		{"key: client", "x-api-key:" + canary, "?:" + fingerprint},
		{"key: client", "x-api-key:" + fingerprint, "x-api-key:" + fingerprint},
		{"key: client", "ip:192.0.2.7+x-api-key:" + canary, "ip:192.0.2.7+?:" + fingerprint},
		{"key: metadata:x-api-key", "ip:192.0.2.7", "ip:192.0.2.7"},
		{"key: ip", "ip:2001:db8::/32", "ip:2001:db8::/32"},
		{"key: network", "network:192.0.2.0/24", "network:192.0.2.0/24"},
	} {
		// These are a valid quota, a parse error, a compile error and a burst below the cost.
		for quota, exitCode := range map[string]int{"rate: 5/s": 0, "rate: 500": 1, "burst: 0": 1, "rate: 1/s": 1} {
			path := write(t, "policy.yaml", fmt.Appendf(nil, "server: {cost: 2, limits: {rate: 9/s, overrides: {'%s': {%s}}, %s}}", c.label, quota, c.fields))
			Contains(t, command(t, exitCode, "explain", "--json", "--ignore-annotations", "--policy", path, descriptorPath), c.expected)
		}
	}
}

func TestSecrets_EqualRedactedLabels_AreAllListed(t *testing.T) {
	path := write(t, "policy.yaml", []byte(ServerLimits("{rate: 9/s, overrides: {'tenant:a': {rate: 5/s}, 'user:a': {rate: 6/s}}}")))
	Contains(t, command(t, 0, "explain", "--json", "--ignore-annotations", "--policy", path, shop(t)), "5/s", "6/s")
}
