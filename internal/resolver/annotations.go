package resolver

import (
	"cmp"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// readDescriptors lists every service and method, and reads their annotations.
func (r *resolver) readDescriptors() {
	var services []protoreflect.ServiceDescriptor
	// Options are read after the walk, which holds a lock that decoding them needs too.
	cmp.Or(r.Files, protoregistry.GlobalFiles).RangeFiles(func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			services = append(services, file.Services().Get(i))
		}
		return true
	})
	slices.SortFunc(services, func(a, b protoreflect.ServiceDescriptor) int { return cmp.Compare(a.FullName(), b.FullName()) })

	selected := make(map[string]bool, len(r.Services))
	for _, name := range r.Services {
		selected[name] = true
	}
	for _, service := range services {
		name := string(service.FullName())
		r.services[name] = true
		annotated := !r.IgnoreAnnotations && (len(r.Services) == 0 || selected[name])
		if annotated {
			r.overlay(name, fromAnnotation, annotation(service, grpclimitv1.E_Service))
		}
		for i := range service.Methods().Len() {
			method := service.Methods().Get(i)
			methodName := name + "/" + string(method.Name())
			r.methods[methodName] = method
			if annotated {
				r.overlay(methodName, fromAnnotation, annotation(method, grpclimitv1.E_Method))
			}
		}
	}
	for _, name := range r.Services {
		if !r.services[name] {
			r.reportUnknownName("Services", fmt.Sprintf("no service is named %q", name), name, maps.Keys(r.services))
		}
	}
}

// annotation returns nil if d has none.
func annotation(d protoreflect.Descriptor, option protoreflect.ExtensionType) *grpclimitv1.Scope {
	scope, _ := proto.GetExtension(d.Options(), option).(*grpclimitv1.Scope)
	return scope
}
