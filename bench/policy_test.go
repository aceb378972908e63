package bench

import (
	"fmt"
	"strconv"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// manyMethods returns a policy that gives each of n methods its own limit.
func manyMethods(n int) string {
	var text strings.Builder
	text.WriteString("methods:\n")
	for i := range n {
		fmt.Fprintf(&text, "  api.v1.Service%d/Method%d:\n    limits: [{rate: %d/m}]\n", i/20, i, i+1)
	}
	return text.String()
}

// manyOverrides gives a label's format a number, and its two low bytes.
func manyOverrides(n int, label string) string {
	var text strings.Builder
	text.WriteString(ServerLimits("{name: each, rate: 9/s}") + "\noverrides:\n")
	for i := range n {
		fmt.Fprintf(&text, "  - {limit: each, client: '"+label+"', rate: %[1]d/m}\n", i+1, i>>8, i&255)
	}
	return text.String()
}

// annotatedAPI returns the same limits as annotations.
func annotatedAPI(b *testing.B, n int) resolver.Sources {
	file := &descriptorpb.FileDescriptorProto{Name: new("api.proto"), Package: new("api.v1"), MessageType: []*descriptorpb.DescriptorProto{{Name: new("M")}}}
	for i := range n {
		if i%20 == 0 {
			file.Service = append(file.Service, &descriptorpb.ServiceDescriptorProto{Name: new(fmt.Sprint("Service", i/20))})
		}
		options, service := &descriptorpb.MethodOptions{}, file.GetService()[i/20]
		proto.SetExtension(options, grpclimitv1.E_Method, &grpclimitv1.Scope{Limits: []*grpclimitv1.Limit{{Rate: fmt.Sprint(i+1, "/m")}}})
		service.Method = append(service.Method, &descriptorpb.MethodDescriptorProto{
			Name: new(fmt.Sprint("Method", i)), InputType: new("M"), OutputType: new("M"), Options: options,
		})
	}
	files, err := protodesc.NewFiles(&descriptorpb.FileDescriptorSet{File: []*descriptorpb.FileDescriptorProto{file}})
	RequireNoError(b, err)
	return resolver.Sources{Files: files}
}

func BenchmarkPolicy(b *testing.B) {
	for _, n := range []int{1000, 10_000} {
		text, annotated := []byte(manyMethods(n)), annotatedAPI(b, n)
		parsed, limiter := Policy(b, string(text)), Build(b, interceptor.ServerConfig{AllowUnknownNames: true}, "")
		customers, networks := manyOverrides(5*n, "tenant:customer-%[1]d"), manyOverrides(5*n, "ip:10.%[2]d.%[3]d.0/24")
		amended, ranged := Policy(b, customers), Policy(b, networks)
		keyed := Build(b, interceptor.ServerConfig{Key: keyfunc.Public(keyfunc.Metadata("tenant"))}, "")
		for _, step := range []struct {
			name string
			do   func() error
		}{
			{"parse", func() error { _, err := policy.Parse(text); return err }},
			{"resolve", func() error { _, err := resolver.Resolve(annotated); return err }},
			{"update", func() error { return limiter.Update(parsed) }},
			{"parse-5x-overrides", func() error { _, err := policy.Parse([]byte(customers)); return err }},
			{"update-5x-overrides", func() error { return keyed.Update(amended) }},
			{"update-5x-networks", func() error { return keyed.Update(ranged) }},
		} {
			b.Run("step="+step.name+"/methods="+strconv.Itoa(n)+"/impl="+ours, func(b *testing.B) {
				for b.Loop() {
					RequireNoError(b, step.do())
				}
			})
		}
	}
}
