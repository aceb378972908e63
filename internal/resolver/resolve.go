package resolver

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"maps"
	"regexp"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/notation"
	"github.com/grpclimit/grpclimit/internal/spelling"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	healthService = "grpc.health.v1.Health"
	// maxErrors bounds both the length of an error and the work of suggesting names.
	maxErrors = 20
)

var (
	validServiceName = regexp.MustCompile(`^[\w.-]+$`)
	validMethodName  = regexp.MustCompile(`^[\w.-]+/[\w.-]+$`)
)

// Sources is all that a [Table] is made from. The fields are those of
// interceptor.ServerConfig, except as noted.
type Sources struct {
	// Side is nil for a server.
	Side *Side
	// Quota is a client's shorthand.
	PerClient, Global, Quota meter.Quota
	Policy                   *grpclimitv1.Policy
	Services                 []string
	ShedOverload             bool
	IgnoreAnnotations        bool
	AllowUnknownNames        bool
	// Keys names the further keys that limits may use.
	Keys []string
	// Files holds the descriptors. Nil means those linked into the program.
	Files *protoregistry.Files
}

type resolver struct {
	Sources
	services map[string]bool
	methods  map[string]protoreflect.MethodDescriptor // nil for one known only by name
	scopes   map[string]*scope
	shared   map[string]*Limit
	// ranked is the first location where the policy sets a priority.
	ranked string
	ended  int
	errs   []error
	// unknownNames has the errors that reportUnknownName has reported, without their suggestions.
	unknownNames map[string]bool
}

// Resolve lays the policy over the annotations and the shorthand. Its error
// lists each error, with its location and its fix.
func Resolve(sources Sources) (*Table, error) {
	sources.Side = cmp.Or(sources.Side, server)
	r := &resolver{
		Sources:  sources,
		services: map[string]bool{},
		methods:  map[string]protoreflect.MethodDescriptor{},
		scopes:   map[string]*scope{},
		shared:   map[string]*Limit{},

		unknownNames: map[string]bool{},
	}
	r.report(fromPolicy, rejectUnknownFields(r.Policy))
	for _, l := range r.compileLimits(sharedScope, fromPolicy, r.Policy.GetShared()) {
		r.shared[l.Name] = l
	}
	for _, service := range r.Side.exempt {
		r.overlay(service, fromConfig, &grpclimitv1.Scope{Exempt: new(true)})
	}
	r.readShorthand()
	r.readDescriptors()
	r.services[healthService] = true
	r.readPolicy()
	r.readPolicyOverrides()
	table := r.buildTable()
	if r.ranked != "" && len(r.errs) == 0 && !slices.ContainsFunc(table.Limits, (*Limit).ranks) {
		r.report(r.ranked, errors.New("priority has no effect without ShedOverload, adaptive, fair, or max_in_flight with max_wait: add one, or remove it"))
	}
	if len(r.errs) > 0 {
		return nil, errors.Join(r.errs...)
	}
	return table, nil
}

func (r *resolver) hasMaxErrors() bool { return len(r.errs) == maxErrors }

func (r *resolver) report(location string, err error) {
	if err == nil || r.hasMaxErrors() {
		return
	}
	err = fmt.Errorf("%.400s: %w", location, err)
	if !slices.ContainsFunc(r.errs, func(seen error) bool { return seen.Error() == err.Error() }) {
		r.errs = append(r.errs, err)
	}
}

// reportUnknownName reports message with the valid name nearest to name. That
// search reads every valid name, so it is not repeated for a repeated error.
func (r *resolver) reportUnknownName(location, message, name string, valid iter.Seq[string]) {
	id := fmt.Sprintf("%.400s: %s", location, message)
	if !r.unknownNames[id] {
		r.unknownNames[id] = true
		r.report(location, errors.New(message+r.suggest(name, valid)))
	}
}

func (r *resolver) suggest(wrong string, valid iter.Seq[string]) string {
	if r.hasMaxErrors() {
		return ""
	}
	return spelling.Suggest(wrong, valid)
}

func (r *resolver) readShorthand() {
	add := func(field, name, keyField string, quota meter.Quota) {
		if quota == (meter.Quota{}) {
			return
		}
		quota.Burst = cmp.Or(quota.Burst, int(r.Side.defaultBurst))
		quota, err := quota.Normalize()
		if err != nil {
			r.report(field, err)
			return
		}
		limit := &grpclimitv1.Limit{Name: name, Key: keyField, Rate: notation.Spell(quota.Rate), Burst: new(int64(max(quota.Burst, 1)))}
		r.overlay(serverScope, fromConfig, &grpclimitv1.Scope{Limits: []*grpclimitv1.Limit{limit}})
	}
	add("Quota", "quota", KeyGlobal, r.Quota)
	add("PerClient", "per-client", KeyClient, r.PerClient)
	add("Global", "global", KeyGlobal, r.Global)
	if r.ShedOverload {
		r.overlay(serverScope, fromConfig, &grpclimitv1.Scope{Limits: []*grpclimitv1.Limit{{Name: "overload", Adaptive: true}}})
	}
}

func (r *resolver) readPolicy() {
	r.overlay(serverScope, fromPolicy, r.Policy.GetServer())
	for name, msg := range r.entries("service", r.Policy.GetServices(), validServiceName, maps.Keys(r.services)) {
		if !r.services[name] && r.acceptUnknown("service", name, maps.Keys(r.services)) {
			r.services[name] = true
		}
		r.overlay(name, fromPolicy, msg)
	}
	for name, msg := range r.entries("method", r.Policy.GetMethods(), validMethodName, maps.Keys(r.methods)) {
		if _, known := r.methods[name]; !known && r.acceptUnknown("method", name, maps.Keys(r.methods)) {
			r.methods[name] = nil
		}
		r.overlay(name, fromPolicy, msg)
	}
}

// entries yields the well-formed entries in order, with no leading slash.
func (r *resolver) entries(kind string, scopes map[string]*grpclimitv1.Scope, valid *regexp.Regexp, known iter.Seq[string]) iter.Seq2[string, *grpclimitv1.Scope] {
	return func(yield func(string, *grpclimitv1.Scope) bool) {
		for _, written := range slices.Sorted(maps.Keys(scopes)) {
			name, slashed := strings.CutPrefix(written, "/")
			_, twice := scopes[name]
			switch {
			case !valid.MatchString(name) || name == serverScope || name == sharedScope:
				r.reportUnknownName(formatLocation(fromPolicy, key.RedactEmbedded(written)), fmt.Sprintf(
					`write the full name of one %s, as in services: {pkg.Service: …} or methods: {pkg.Service/Method: …}`, kind), name, known)
			case slashed && twice:
				r.report(formatLocation(fromPolicy, name), errors.New("it is listed both with and without a leading slash: keep one"))
			case !yield(name, scopes[written]):
				return
			}
		}
	}
}

func (r *resolver) acceptUnknown(kind, name string, known iter.Seq[string]) bool {
	if !r.AllowUnknownNames {
		r.reportUnknownName(formatLocation(fromPolicy, name), fmt.Sprintf("no descriptor has this %s (a proxy can set AllowUnknownNames)", kind), name, known)
	}
	return r.AllowUnknownNames
}

func (r *resolver) buildTable() *Table {
	names := slices.AppendSeq([]string{AnyMethod}, maps.Keys(r.methods))
	for service := range r.services {
		if r.scopes[service] != nil {
			names = append(names, service+"/"+AnyMethod)
		}
	}
	slices.Sort(names)

	table := &Table{Side: r.Side, EndedOverrides: r.ended, Methods: make([]*Method, len(names))}
	checks := map[*Limit]*limitCheck{}
	for i, name := range names {
		descriptor := r.methods[name]
		m := &Method{Name: name, Undescribed: descriptor == nil, Streaming: descriptor != nil && isStreaming(descriptor)}
		m.ClientStreams = descriptor != nil && descriptor.IsStreamingClient()
		service, _, _ := strings.Cut(name, "/")
		r.cover(m, serverScope, service, name)
		if service == healthService { // a server that sheds its health checks is restarted for being busy
			m.Limits = slices.DeleteFunc(m.Limits, func(l *Limit) bool {
				if l.Kind == Adaptive && strings.HasPrefix(l.Scope, healthService) {
					r.report(l.Location(), errors.New("health checks are never shed: remove adaptive"))
				}
				return l.Kind == Adaptive
			})
		}
		for _, l := range m.Limits {
			if checks[l] == nil {
				checks[l] = newLimitCheck(l)
				table.Limits = append(table.Limits, l)
			}
			checks[l].visit(r, m, descriptor)
		}
		table.Methods[i] = m
	}
	for _, l := range table.Limits {
		if err := checks[l].findError(); err != nil {
			r.report(l.Location(), err)
		}
	}
	return table
}
