package resolver_test

import (
	"fmt"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"
	"google.golang.org/protobuf/types/known/emptypb"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/resolver"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func row(table *resolver.Table, method string) string {
	for _, m := range table.Methods {
		if m.Name == method {
			parts := []string{fmt.Sprint("cost ", m.Cost)}
			for _, l := range m.Limits {
				parts = append(parts, fmt.Sprintf("%s=%v", l.Name, l.Quota))
			}
			return strings.Join(parts, "; ")
		}
	}
	return "no row"
}

// The annotated service also sets options 50000 and 50010, so these cases show
// that the option number does not collide.
func TestLayers(t *testing.T) {
	const (
		service   = "test.v1.Annotated"
		perClient = "; per-client=1/m, burst 50"
		annotated = "; annotated=10/h, burst 10"
		tight     = "; test.v1.Annotated/Tight=2/h, burst 2"
		health    = "grpc.health.v1.Health"
	)
	for name, c := range map[string]struct{ policy, method, expected string }{
		"limits add up":         {"{}", service + "/Tight", "cost 1" + perClient + annotated + tight},
		"cost":                  {"{}", service + "/Costly", "cost 5" + perClient + annotated},
		"exempt":                {"{}", service + "/Exempt", "cost 1"},
		"skip":                  {"{}", service + "/Skipping", "cost 1" + perClient},
		"unknown methods":       {"{}", "*", "cost 1" + perClient},
		"health starts exempt":  {"{}", health + "/*", "cost 1"},
		"an exemption ends":     {"services: {" + health + ": {exempt: false}}", health + "/*", "cost 1" + perClient},
		"limits end it too":     {"methods: {" + service + "/Exempt: {limits: {name: a, rate: 1/s}}}", service + "/Exempt", "cost 1" + perClient + annotated + "; a=1/s, burst 1"},
		"same name replaces":    {"methods: {" + service + "/Tight: {limits: {rate: 2.5/s}}}", service + "/Tight", "cost 1" + perClient + annotated + "; test.v1.Annotated/Tight=2.5/s, burst 3"},
		"the shorthand too":     {ServerLimits("{name: per-client, rate: unlimited}"), "*", "cost 1; per-client=unlimited"},
		"narrowest cost wins":   {"services: {" + service + ": {cost: 2}}", service + "/Costly", "cost 5" + perClient + annotated},
		"policy lifts it all":   {"services: {" + service + ": {exempt: true}}", service + "/Tight", "cost 1"},
		"own limit when exempt": {"{server: {exempt: true}, methods: {test.v1.Echo/Unary: {limits: {name: a, rate: 0/s}}}}", "test.v1.Echo/Unary", "cost 1; a=0/s"},
		"shared is used once":   {"{shared: [{name: w, max_in_flight: 2}], server: {use: w}, services: {test.v1.Echo: {use: w}}}", "test.v1.Echo/Unary", "cost 1" + perClient + "; w=2 in flight"},
	} {
		t.Run(name, func(t *testing.T) {
			table, err := resolver.Resolve(resolver.Sources{PerClient: meter.Quota{Rate: 1.0 / 60, Burst: 50}, Policy: Policy(t, c.policy)})
			RequireNoError(t, err)
			Equal(t, c.method, row(table, c.method), c.expected)
		})
	}
}

func TestChoosingAnnotations(t *testing.T) {
	for _, sources := range []resolver.Sources{{IgnoreAnnotations: true}, {Services: []string{"test.v1.Echo"}}} {
		table, err := resolver.Resolve(sources)
		RequireNoError(t, err)
		Equal(t, "limits", len(table.Limits), 0)
	}
	_, err := resolver.Resolve(resolver.Sources{Services: []string{"Echo"}})
	RequireErrorContains(t, err, "Services", `"test.v1.Echo"`)
}

func TestErrorsNameTheLocationAndTheFix(t *testing.T) {
	onUnary := func(scope string) string { return "methods: {test.v1.Echo/Unary: " + scope + "}" }
	for text, expected := range map[string][]string{
		"methods: {test.v1.Echo/Unray: {}}":                                 {"Unray", `"test.v1.Echo/Unary"`, "AllowUnknownNames"},
		"methods: {test.v1.Echo: {}}":                                       {"full name of one method"},
		"services: {Echo: {}}":                                              {`"test.v1.Echo"`},
		onUnary("{use: write}") + "\nshared: [{name: writes, rate: 1/s}]":   {"test.v1.Echo/Unary", `"writes"`},
		onUnary("{skip: globl}"):                                            {"skip", `"global"`},
		onUnary("{cost: 11}"):                                               {"test.v1.Echo/Unary", "cost 11 is above burst 10", "raise the burst"},
		onUnary("{cost: 2, limits: {rate: 9/s, tiers: {a: {rate: 1/s}}}}"):  {"cost 2", "tier a"},
		onUnary("{exempt: true, limits: {rate: 1/s}}"):                      {"exempt and has limits"},
		onUnary("{limits: {rate: 1/s, key: acount}}"):                       {`"account"`},
		onUnary("{limits: {rate: 1/s, key: 'field:account.emial'}}"):        {"test.v1.Account", `"email"`},
		onUnary("{limits: {rate: 1/s, key: 'field:tags'}}"):                 {"repeated"},
		onUnary("{limits: {rate: 1/s, key: 'field:account'}}"):              {"is a message"},
		"methods: {test.v1.Echo/Bidi: {limits: {rate: 1/s, key: field:a}}}": {"stream"},
		ServerLimits("{rate: 1/s}, {rate: 2/s}"):                            {"limit 1 needs a name", "limit 2"},
		ServerLimits("{name: a, rate: 1/s}, {name: a, rate: 2/s}"):          {"same name"},
		ServerLimits("{name: 'a\"b', rate: 1/s}"):                           {"a name may have"},
		ServerLimits("{name: Global, rate: 9/s}"):                           {`to replace "global"`},
		"methods: {test.v1.Echo.Unary: {}}":                                 {`"test.v1.Echo/Unary"`},
		ServerLimits("{burst: 5}"):                                          {"needs a rate"},
		ServerLimits("{rate: 1/s, burst: 0}"):                               {"burst 0"},
		ServerLimits("{rate: 1MiB/s}"):                                      {"unit: BYTES"},
		ServerLimits("{rate: 1e30/s}"):                                      {"at most"},
		ServerLimits("{rate: 0.0000000001/s}"):                              {"100 years"},
		ServerLimits("{rate: 1/s, max_in_flight: 1}"):                       {"two limits"},
		ServerLimits("{max_in_flight: 1, unit: BYTES}"):                     {"apply to a rate"},
		ServerLimits("{adaptive: true, rate: 1/s}"):                         {"finds its own number"},
		ServerLimits("{adaptive: true, key: ip}"):                           {"remove key"},
		ServerLimits("{rate: 9/s, fair: true}"):                             {`key: "global"`},
		ServerLimits("{rate: 9/s, key: global, fair: true, max_wait: 1s}"):  {"max_wait"},
		ServerLimits("{rate: 9/s, burst: 1, key: global, fair: true}"):      {"at least 4"},
		"services: {grpc.health.v1.Health: {limits: {adaptive: true}}}":     {"never shed"},
		ServerLimits("{max_in_flight: 1, tiers: {a: {rate: 1/s}}}"):         {`tier "a"`, "do not mix"},
		ServerLimits("{rate: 9/s, tiers: {a: ~}}"):                          {"empty"},
		ServerLimits("{rate: 9/s, key: global, tiers: {a: {rate: 1/s}}}"):   {"one budget"},
		ServerLimits("{rate: 9/s, overrides: {acme: {rate: 9/s}}}"):         {"not a label"},
		ServerLimits("{rate: 9/s, lease: 1s}"):                              {`key "global"`},
	} {
		_, err := resolver.Resolve(resolver.Sources{Global: meter.Quota{Rate: 10}, Keys: []string{"account"}, Policy: Policy(t, text)})
		RequireErrorContains(t, err, expected...)
	}
	_, err := resolver.Resolve(resolver.Sources{PerClient: meter.Quota{Burst: 5}})
	RequireErrorContains(t, err, "PerClient", "no rate")
}

func TestErrorsInAnnotationsNameTheMethod(t *testing.T) {
	newer := &grpclimitv1.Limit{Rate: "1/s"}
	newer.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 99, protowire.VarintType), 1))
	for expected, limit := range map[string]*grpclimitv1.Limit{"no period": {Rate: "100"}, "upgrade": newer} {
		options := &descriptorpb.MethodOptions{}
		proto.SetExtension(options, grpclimitv1.E_Method, &grpclimitv1.Scope{Limits: []*grpclimitv1.Limit{limit}})
		empty := new(".google.protobuf.Empty")
		files, err := protodesc.NewFiles(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{
			protodesc.ToFileDescriptorProto(emptypb.File_google_protobuf_empty_proto),
			{
				Name: new("a.proto"), Package: new("a"), Dependency: []string{"google/protobuf/empty.proto"},
				Service: []*descriptorpb.ServiceDescriptorProto{{
					Name:   new("B"),
					Method: []*descriptorpb.MethodDescriptorProto{{Name: new("C"), InputType: empty, OutputType: empty, Options: options}},
				}},
			},
		}})
		RequireNoError(t, err)
		_, err = resolver.Resolve(resolver.Sources{Files: files})
		RequireErrorContains(t, err, "annotation for a.B/C", expected)
	}
}
