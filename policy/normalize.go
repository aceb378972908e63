package policy

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/spelling"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

const (
	maxValues       = 1_000_000
	maxExpandedText = 2 * maxFileSize
	maxMergeDepth   = 32
)

// normalizer turns YAML into the JSON that protojson reads. It follows the
// schema as it goes, so that each error is reported on the user's own line.
type normalizer struct {
	values, text int
}

func newErrorAt(node *yaml.Node, path string, err error) error {
	if path == "" {
		return fmt.Errorf("line %d: %w", node.Line, err)
	}
	return fmt.Errorf("line %d: %.300s: %w", node.Line, strings.TrimPrefix(path, "."), err)
}

// visit follows an alias, and counts the node against the limits on expansion.
func (n *normalizer) visit(node *yaml.Node) (*yaml.Node, error) {
	written := node
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	n.values++
	if n.text += len(node.Value); n.values > maxValues || n.text > maxExpandedText {
		return nil, newErrorAt(written, "", fmt.Errorf("the policy expands to more than %d values or %d MiB", maxValues, maxExpandedText>>20))
	}
	return node, nil
}

type entry struct{ key, value *yaml.Node }

// entries lists a mapping with its merge keys ("<<") expanded. Its own entries
// win over merged ones. Names are compared in the form that canonical returns,
// and appear in errors in the form that redact returns.
func (n *normalizer) entries(node *yaml.Node, path string, depth int, canonical, redact func(string) string) ([]entry, error) {
	if node.Kind != yaml.MappingNode {
		return nil, newErrorAt(node, path, errors.New("expected a mapping of names to values, such as {rate: 100/s}"))
	}
	if depth > maxMergeDepth {
		return nil, newErrorAt(node, path, fmt.Errorf("merge keys are nested more than %d deep", maxMergeDepth))
	}
	var own, merged []entry
	lines := map[string]int{}
	for pair := range slices.Chunk(node.Content, 2) {
		key, err := n.visit(pair[0])
		if err != nil {
			return nil, err
		}
		value, err := n.visit(pair[1])
		if err != nil {
			return nil, err
		}
		if key.Kind != yaml.ScalarNode {
			return nil, newErrorAt(key, path, errors.New("expected a name"))
		}
		name := canonical(key.Value)
		if first, repeated := lines[name]; repeated {
			return nil, newErrorAt(key, path, fmt.Errorf("%.80q is repeated from line %d: keep one", redact(key.Value), first))
		}
		lines[name] = key.Line
		if key.ShortTag() != "!!merge" {
			own = append(own, entry{key, value})
			continue
		}
		err = n.each(value, func(_ int, source *yaml.Node) error {
			inherited, err := n.entries(source, path, depth+1, canonical, redact)
			merged = append(merged, inherited...)
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	for _, e := range merged {
		if name := canonical(e.key.Value); lines[name] == 0 {
			own, lines[name] = append(own, e), e.key.Line
		}
	}
	return own, nil
}

// each visits the items of a list. A lone value counts as a list of one.
func (n *normalizer) each(node *yaml.Node, do func(int, *yaml.Node) error) error {
	if node.Kind != yaml.SequenceNode {
		return do(0, node)
	}
	for i, item := range node.Content {
		item, err := n.visit(item)
		if err == nil {
			err = do(i, item)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

var afterComma = regexp.MustCompile(`^\d`) // no field starts with a digit

var scopeFields = new(grpclimitv1.Scope).ProtoReflect().Descriptor().Fields()

func findField(fields protoreflect.FieldDescriptors, name string) protoreflect.FieldDescriptor {
	if field := fields.ByName(protoreflect.Name(name)); field != nil {
		return field
	}
	for i := range fields.Len() {
		if spelling.Fold(string(fields.Get(i).Name())) == spelling.Fold(name) {
			return fields.Get(i)
		}
	}
	return nil
}

func (n *normalizer) message(node *yaml.Node, schema protoreflect.MessageDescriptor, path string) (map[string]any, error) {
	entries, err := n.entries(node, path, 0, spelling.Fold, redactFieldName)
	if err != nil {
		return nil, err
	}
	for _, e := range entries {
		if afterComma.MatchString(e.key.Value) {
			return nil, newErrorAt(e.key, path, fmt.Errorf("a comma inside braces ends the value before %.40q: write numbers with no comma", redactFieldName(e.key.Value)))
		}
	}
	object := make(map[string]any, len(entries))
	for _, e := range entries {
		field := findField(schema.Fields(), e.key.Value)
		if field == nil && schema.Name() == "Limit" && findField(scopeFields, e.key.Value) != nil {
			return nil, newErrorAt(e.key, path, fmt.Errorf("%.80q is set on the server, a service or a method: move it out, beside limits", e.key.Value))
		}
		if field == nil {
			return nil, newErrorAt(e.key, path, fmt.Errorf("unknown field %.80q%s", redactFieldName(e.key.Value), spelling.Suggest(e.key.Value, spelling.FieldNames(schema.Fields()))))
		}
		name := string(field.Name())
		// A heading whose contents are all commented out is empty, not wrong.
		if isNull(e.value) && (field.IsList() || field.Message() != nil) {
			continue
		}
		redactMapKey := key.RedactEmbedded
		if schema.Name() == "Limit" && name == "overrides" {
			source := inferKeySource(entries)
			redactMapKey = func(label string) string { return key.Redact(label, source) }
		}
		if object[name], err = n.field(e.value, field, path+"."+name, redactMapKey); err != nil {
			return nil, err
		}
	}
	return object, nil
}

func (n *normalizer) field(node *yaml.Node, field protoreflect.FieldDescriptor, path string, redactMapKey func(string) string) (any, error) {
	switch {
	case field.IsMap():
		return n.mapField(node, field, path, redactMapKey)
	case field.IsList():
		list := []any{}
		err := n.each(node, func(i int, item *yaml.Node) error {
			value, err := n.single(item, field, fmt.Sprintf("%s[%d]", path, i))
			list = append(list, value)
			return err
		})
		return list, err
	}
	return n.single(node, field, path)
}

func (n *normalizer) mapField(node *yaml.Node, field protoreflect.FieldDescriptor, path string, redactKey func(string) string) (map[string]any, error) {
	canonical := strings.TrimSpace
	if field.MapValue().Message().Name() == "Scope" {
		canonical = func(name string) string { return strings.TrimSpace(strings.TrimLeft(name, "/ \t")) }
	}
	entries, err := n.entries(node, path, 0, canonical, redactKey)
	if err != nil {
		return nil, err
	}
	object := make(map[string]any, len(entries))
	for _, e := range entries {
		name := canonical(e.key.Value)
		if object[name], err = n.single(e.value, field.MapValue(), fmt.Sprintf("%s[%.200q]", path, redactKey(name))); err != nil {
			return nil, err
		}
	}
	return object, nil
}

func (n *normalizer) single(node *yaml.Node, field protoreflect.FieldDescriptor, path string) (any, error) {
	switch {
	case field.Message() != nil && isNull(node):
		return map[string]any{}, nil
	case field.Message() != nil:
		return n.message(node, field.Message(), path)
	}
	value, err := scalar(node, field)
	if err != nil && key.RedactEmbedded(node.Value) != node.Value { // err would quote the label
		err = fmt.Errorf("%.80q is not a valid value: check its field name and indentation", key.RedactEmbedded(node.Value))
	}
	if err != nil {
		return nil, newErrorAt(node, path, err)
	}
	return value, nil
}
