package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/descriptorpb"

	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func write(t *testing.T, name string, data []byte) string {
	path := filepath.Join(t.TempDir(), name)
	RequireNoError(t, os.WriteFile(path, data, 0o600))
	return path
}

func descriptorSet(t *testing.T, files ...protoreflect.FileDescriptor) string {
	var set descriptorpb.FileDescriptorSet
	for _, file := range files {
		set.File = append(set.File, protodesc.ToFileDescriptorProto(file))
	}
	data, err := proto.Marshal(&set)
	RequireNoError(t, err)
	return write(t, "api.binpb", data)
}

func shop(t *testing.T) string {
	return descriptorSet(t, descriptorpb.File_google_protobuf_descriptor_proto, grpclimitv1.File_grpclimit_v1_options_proto, shopv1.File_shop_v1_shop_proto)
}

func command(t *testing.T, expectedExit int, args ...string) string {
	t.Helper()
	var output strings.Builder
	Equal(t, "exit code of "+strings.Join(args, " "), run(args, &output, &output), expectedExit)
	return output.String()
}

func TestCheck(t *testing.T) {
	api, keyed := shop(t), write(t, "keyed.yaml", []byte(ServerLimits("{rate: 9/s, key: account}")))
	Contains(t, command(t, 0, "check", api), "ok: 2 limits")
	Contains(t, command(t, 0, "check", api, "--policy", keyed, "--keys", "account"), "ok: 3 limits")
	Contains(t, command(t, 1, "check", "--policy", keyed, api), `key "account"`)
	Contains(t, command(t, 1, "check", "--per-client", "100/s,4", api), "shop.v1.Accounts/Search", "cost 5 is above burst 4")
	Contains(t, command(t, 1, "check", "--policy", write(t, "bad.yaml", []byte("\nservre: {}")), api), "bad.yaml: line 2", `"server"`)
	Contains(t, command(t, 1, "check", keyed), "not a descriptor set")
	Contains(t, command(t, 1, "check", descriptorSet(t, shopv1.File_shop_v1_shop_proto)), "--include_imports")
	linked := "{services: {grpc.reflection.v1.ServerReflection: {exempt: true}}, methods: {grpc.health.v1.Health/Check: {cost: 2}}}"
	Contains(t, command(t, 0, "check", "--policy", write(t, "linked.yaml", []byte(linked)), api), "ok")
	Contains(t, command(t, 2, "chek", api), "Usage")
}

func TestExplain(t *testing.T) {
	api := shop(t)
	Contains(t, command(t, 0, "explain", "--global", "50/s", api),
		"shop.v1.Accounts/Login: on the default quotas, one client's calls are at most 5 in a second, 10 in a minute",
		"shop.v1.Accounts/Search, cost 5: on the default quotas, one client's calls are at most 20 in a second, 610 in a minute",
		"annotation for shop.v1.Accounts/Login", "config for server")

	var report struct{ Methods []methodReport }
	RequireNoError(t, json.Unmarshal([]byte(command(t, 0, "explain", "--json", api)), &report))
	search := report.Methods[len(report.Methods)-2]
	Equal(t, "method", search.Method, "shop.v1.Accounts/Search")
	Equal(t, "bound", *search.MaxCalls, bound{60, 1240})
}

func TestExplainBudgets(t *testing.T) {
	budgets := write(t, "budgets.yaml", []byte(ServerLimits("{name: c, rate: 900/month, window: CALENDAR, time_zone: Asia/Tokyo}, "+
		"{name: s, rate: 10/20s, window: SLIDING}, {name: f, max_in_flight: 5, across_replicas: true}, {name: r, rate: 1kB/s, unit: RESPONSE_BYTES}")+
		"\noverrides: {limit: s, client: 'ip:192.0.2.7', rate: 99/s, until: 2020-01-01T00:00:00Z}"))
	Contains(t, command(t, 0, "explain", "--ignore-annotations", "--policy", budgets, shop(t)),
		"at most 10 in a second, 30 in a minute", "900/month, by the calendar in Asia/Tokyo", "across a boundary 1800 in a second", "overrides that have ended, and can be deleted: 1", "10/20s, sliding",
		"5 in flight across replicas", "response_bytes: 2000 in a second")
}
