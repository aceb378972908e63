package policy

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"time"

	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/grpclimit/grpclimit/internal/notation"
	"github.com/grpclimit/grpclimit/internal/spelling"
)

var booleans = map[string]bool{"true": true, "yes": true, "on": true, "false": false, "no": false, "off": false}

// scalar returns one value of a policy file in its usual spelling.
func scalar(node *yaml.Node, field protoreflect.FieldDescriptor) (any, error) {
	text := strings.TrimSpace(node.Value)
	switch {
	case node.Kind != yaml.ScalarNode:
		return nil, errors.New("expected one value, not a list or a mapping")
	case isNull(node):
		return nil, errors.New("the value is missing")
	case field.Kind() == protoreflect.BoolKind:
		value, ok := booleans[strings.ToLower(text)]
		if !ok {
			return nil, fmt.Errorf("%.40q is not true or false", text)
		}
		return value, nil
	case field.Kind() == protoreflect.EnumKind:
		return enumValue(text, field.Enum().Values())
	case field.Kind() == protoreflect.Int64Kind:
		return notation.ParseWholeNumber(text)
	case text == "":
	case field.Name() == "rate":
		written, err := notation.ParseRate(text)
		return written.String(), err
	case field.Name() == "max_wait", field.Name() == "lease":
		d, err := notation.ParsePeriod(text)
		return d.String(), err
	case field.Name() == "until":
		moment, err := notation.ParseMoment(text)
		return moment.Format(time.RFC3339Nano), err
	}
	return text, nil
}

func enumValue(text string, values protoreflect.EnumValueDescriptors) (string, error) {
	names := map[string]bool{}
	for i := range values.Len() {
		names[string(values.Get(i).Name())] = true
	}
	if name := strings.ToUpper(text); names[name] {
		return name, nil
	}
	return "", fmt.Errorf("unknown value %.40q%s", text, spelling.Suggest(text, maps.Keys(names)))
}
