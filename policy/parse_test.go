package policy_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/encoding/prototext"
	"google.golang.org/protobuf/proto"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func samePolicy(t *testing.T, got, expected *grpclimitv1.Policy) {
	t.Helper()
	if !proto.Equal(got, expected) {
		t.Errorf("got %v\nwant %v", got, expected)
	}
}

func TestFormatV1(t *testing.T) {
	expected := &grpclimitv1.Policy{}
	RequireNoError(t, prototext.Unmarshal([]byte(`
		server {
			limits {name: "per-client" rate: "100/s" burst: 200
				tiers {key: "pro" value {rate: "1000/s"}} tiers {key: "staff" value {rate: "unlimited"}}
				overrides {key: "ip:192.0.2.7" value {rate: "5000/s" burst: 6000}}}
			limits {name: "global" rate: "5000/s" key: "global" lease: "100ms" on_store_error: DENY}}
		services {key: "test.v1.Echo" value {cost: 2 limits {name: "open" max_in_flight: 8 per_method: true shadow: true}}}
		methods {key: "test.v1.Echo/Bidi" value {skip: "per-client" limits {rate: "1MiB/s" unit: BYTES max_wait: "2s"}}}
		methods {key: "test.v1.Echo/Unary" value {use: "writes"}}
		methods {key: "test.v1.Echo/Other" value {exempt: true}}
		shared {name: "writes" rate: "2.5/s"}`), expected))
	got, err := policy.Load("testdata/v1.yaml")
	RequireNoError(t, err)
	samePolicy(t, got, expected)
	_, err = resolver.Resolve(resolver.Sources{Policy: got})
	RequireNoError(t, err)
	samePolicy(t, Policy(t, protojson.MarshalOptions{Indent: "\t"}.Format(expected)), expected)
}

func TestFilesAsPeopleWriteThem(t *testing.T) {
	const clean = "methods:\n  a.B/C:\n    limits:\n      - rate: 5/m\n        unit: BYTES\n        max_wait: 1m\n        burst: 2048\n        shadow: true\n"
	edit := func(pairs ...string) string { return strings.NewReplacer(pairs...).Replace(clean) }
	for name, text := range map[string]string{
		"byte-order mark":      "\uFEFF" + clean,
		"CRLF":                 edit("\n", "\r\n"),
		"comments":             "# limits\n" + edit("5/m", "5/m # slow") + "services:\n  # none yet\n",
		"separators":           "---\n" + clean + "---\n",
		"leading slash":        edit("a.B", "/a.B"),
		"other spellings":      edit("BYTES", "Bytes", "5/m", "5 per minute", "max_wait: 1m", "maxWait: 60 s", "2048", "2KiB", "true", "yes"),
		"no list":              edit("- rate", "  rate"),
		"anchors":              "methods: {a.B/C: {limits: [{<<: [&a {rate: 1/s, unit: BYTES}, *a], rate: 5/m, max_wait: 1m, burst: 2048, shadow: true}]}}",
		"a YAML 1.2 directive": "# limits\n%YAML 1.2\n---\n" + clean,
		"JSON":                 "\uFEFF{\r\n\t\"methods\": {\"a.B\\/C\": {\"limits\": [{\"rate\":\"5\\/m\",\"unit\":\"bytes\",\"maxWait\":\"60s\",\"burst\":\"2048\",\"shadow\":true}]}}}",
	} {
		t.Run(name, func(t *testing.T) { samePolicy(t, Policy(t, text), Policy(t, clean)) })
	}
}

func TestJSONThatIsNotYAML(t *testing.T) {
	label := "tenant:😀\u007f" + strings.Repeat("x", 2000)
	p := Policy(t, `{"shared": [{"overrides": {"tenant:\ud83d\ude00`+label[len("tenant:😀"):]+`"`+"\n"+`: {"burst": 5}}}]}`)
	Equal(t, "burst", p.GetShared()[0].GetOverrides()[label].GetBurst(), 5)
}

func TestParseErrors(t *testing.T) {
	for text, expected := range map[string][]string{
		"":                                     {"empty"},
		"# nothing\n---\n":                     {"empty"},
		"{\n\"server\": {\n\"cots\": 1}}":      {"line 3", `"cost"`},
		"- a":                                  {"line 1", "mapping"},
		"a: [":                                 {"yaml: line"},
		"shadow: true\n---\nshadow: true":      {"line 3", "second document"},
		"shadow: true\nshadow: true":           {"line 2", "repeated from line 1"},
		"methods:\n  a/B: {}\n  /a/B: {}":      {"line 3", "repeated"},
		"server:\n  limits:\n    - brust: 5":   {"line 3", "server.limits[0]", `"brust"`, `"burst"`},
		"methods:\n  a/B:\n    limit: []":      {"line 3", `methods["a/B"]`, `"limits"`},
		"shared:\n  - rate: 100":               {"line 2", "shared[0].rate", "no period", "100/s"},
		"shared:\n  - rate:":                   {"line 2", "missing"},
		"shared: [{max_wait: 1s, maxWait: 1}]": {"repeated"},
		"shared: [{max_wait: 5}]":              {"max_wait", "length of time"},
		"shared: [{unit: byte}]":               {`"BYTES"`},
		"shared: [{burst: 1.5}]":               {"whole number"},
		"shared: [{burst: [1]}]":               {"one value"},
		"server:\n\tcost: 1":                   {"line 2", "tab"},
		"shared: [{rate: 1,000/s}]":            {"no comma"},
		"limits: []":                           {"valid names are", `"server"`},
		"shadow: maybe":                        {"true or false"},
		"server: &a {<<: *a}":                  {"nested"},
	} {
		path := filepath.Join(t.TempDir(), "limits.yaml")
		RequireNoError(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := policy.Load(path)
		RequireErrorContains(t, err, append(expected, path)...)
	}
}

func TestParseRefusesPastItsLimits(t *testing.T) {
	_, err := policy.Parse([]byte("#" + strings.Repeat("x", 8<<20)))
	RequireErrorContains(t, err, "8 MiB")

	merges := "shared:\n- &a0 {name: x}\n"
	for i := 1; i < 20; i++ {
		merges += fmt.Sprintf("- &a%d {<<: [%s]}\n", i, strings.Repeat(fmt.Sprintf("*a%d,", i-1), 9))
	}
	long := "server: {use: [&a " + strings.Repeat("x", 1<<20) + strings.Repeat(", *a", 1000) + "]}"
	for _, text := range []string{merges, long} {
		_, err = policy.Parse([]byte(text))
		RequireErrorContains(t, err, "expands")
	}
	_, err = policy.Parse([]byte(strings.Repeat("[", 1<<20)))
	RequireErrorContains(t, err, "depth")
}

func FuzzPolicy(f *testing.F) {
	v1, err := os.ReadFile("testdata/v1.yaml")
	RequireNoError(f, err)
	for _, seed := range []string{string(v1), "{}", "server: &a {<<: *a}", "shared: [&a {name: a, rate: 1/s}, *a, ~]", "methods: {//: ~}"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		p, err := policy.Parse(data)
		if err != nil {
			return
		}
		if table, err := resolver.Resolve(resolver.Sources{Policy: p, AllowUnknownNames: true}); (table == nil) == (err == nil) {
			t.Fatalf("Resolve returned %v and %v", table, err)
		}
		if written := protojson.Format(p); !strings.ContainsFunc(written, func(r rune) bool { return r > '~' }) && len(data) < 1000 {
			samePolicy(t, Policy(t, written), p)
		}
	})
}
