package resolver

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/spelling"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// limitCheck finds the errors that show only when a limit meets the methods
// it covers.
type limitCheck struct {
	*Limit
	// minBurst is the smallest burst of the limit's quotas, or 0 if none has one.
	minBurst int
	// minBurstFrom is that quota's source, and minBurstOwner its tier or unredacted label.
	minBurstFrom  QuotaSource
	minBurstOwner string
	// A field key must fit one method in scope. The others count by address.
	fieldFound bool
	fieldErr   error
	// seenFields has the elements of Fields.
	seenFields map[protoreflect.FieldDescriptor]bool
}

func newLimitCheck(l *Limit) *limitCheck {
	c := &limitCheck{Limit: l, seenFields: map[protoreflect.FieldDescriptor]bool{}}
	consider := func(owner string, q *Quota) {
		if q == nil { // the limit has an error
			return
		}
		if burst := q.Bucket.Burst; burst > 0 && !l.Kind.CountsPermits() && (c.minBurst == 0 || burst < c.minBurst) {
			c.minBurst, c.minBurstFrom, c.minBurstOwner = burst, q.From, owner
		}
	}
	consider("", l.Quota)
	for name, q := range l.Tiers {
		consider(name, q)
	}
	for label, q := range l.Overrides {
		consider(label, q)
	}
	for label, quotas := range l.PolicyOverrides {
		for _, q := range quotas {
			consider(label, q)
		}
	}
	return c
}

// describeMinBurstOwner returns the phrase that follows the limit's name in an error.
func (c *limitCheck) describeMinBurstOwner() string {
	switch c.minBurstFrom {
	case FromTier:
		return " for tier " + key.RedactEmbedded(c.minBurstOwner)
	case FromOverride, FromPolicyOverride:
		return " for " + c.redactLabel(c.minBurstOwner)
	}
	return ""
}

func (c *limitCheck) visit(r *resolver, m *Method, descriptor protoreflect.MethodDescriptor) {
	switch {
	case c.Unit != grpclimitv1.Limit_CALLS || c.Overdraws || c.minBurst == 0 || m.Cost <= int64(c.minBurst):
	case r.hasMaxErrors(): // redacting a label reads all of Fields
	case c.Kind.isWindow():
		r.report(m.Name, fmt.Errorf("cost %d is above count %d of limit %q%s, so no call could pass: raise the count, or lower the cost", m.Cost, c.minBurst, c.Name, c.describeMinBurstOwner()))
	default:
		r.report(m.Name, fmt.Errorf("cost %d is above burst %d of limit %q%s, so no call could pass: raise the burst, which defaults to the count in the rate, or lower the cost",
			m.Cost, c.minBurst, c.Name, c.describeMinBurstOwner()))
	}
	path, ok := strings.CutPrefix(c.Key, "field:")
	if !ok || descriptor == nil {
		c.fieldFound = c.fieldFound || r.AllowUnknownNames // such a method may have it
		return
	}
	field, err := findField(descriptor, path)
	if err == nil && r.Side.Name == ClientSide && descriptor.IsStreamingServer() {
		err = errors.New("a client opens a stream before its request is sent: use a metadata key")
	}
	switch {
	case err == nil:
		c.fieldFound = true
		if !c.seenFields[field] {
			c.seenFields[field] = true
			c.Fields = append(c.Fields, field)
		}
	case !c.fieldFound && (c.fieldErr == nil || !descriptor.IsStreamingClient()):
		c.fieldErr = fmt.Errorf("key %q fits no method in scope: %s: %w", c.Key, m.Name, err)
	}
}

// findError returns the limit's error, or nil, once all its methods have been visited.
func (c *limitCheck) findError() error {
	isText := func(field protoreflect.FieldDescriptor) bool {
		return field.Kind() == protoreflect.StringKind || field.Kind() == protoreflect.BytesKind
	}
	switch {
	case !c.fieldFound:
		return c.fieldErr
	case c.IgnoreCase && len(c.Fields) > 0 && !slices.ContainsFunc(c.Fields, isText):
		return fmt.Errorf("ignore_case has no effect, as %s is not text: remove it", c.Fields[0].FullName())
	}
	return nil
}

// findField says why the method's request cannot give the key at path.
func findField(method protoreflect.MethodDescriptor, path string) (field protoreflect.FieldDescriptor, err error) {
	if method.IsStreamingClient() {
		return nil, errors.New("the client streams, so there is no one request to take a field from: use a metadata key")
	}
	message := method.Input()
	for name := range strings.SplitSeq(path, ".") {
		if message == nil {
			return nil, fmt.Errorf("%q comes after a field that is not a message", name)
		}
		if field = message.Fields().ByName(protoreflect.Name(name)); field == nil {
			return nil, missingField{message, name}
		}
		if field.Cardinality() == protoreflect.Repeated {
			return nil, fmt.Errorf("%s is repeated: name a single value", field.FullName())
		}
		message = field.Message()
	}
	if message != nil {
		return nil, fmt.Errorf("%q is a message: name one of its fields", path)
	}
	return field, nil
}

// missingField looks for a suggestion only if it is shown.
type missingField struct {
	message protoreflect.MessageDescriptor
	name    string
}

func (e missingField) Error() string {
	return fmt.Sprintf("%s has no field %q%s", e.message.FullName(), e.name, spelling.Suggest(e.name, spelling.FieldNames(e.message.Fields())))
}

func isStreaming(method protoreflect.MethodDescriptor) bool {
	return method.IsStreamingClient() || method.IsStreamingServer()
}
