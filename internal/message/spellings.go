package message

import (
	"cmp"
	"encoding/json"
	"fmt"
	"strconv"

	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/grpclimit/grpclimit/internal/key"
)

// Spellings returns the key texts of a value as it is written in the JSON of any
// of the fields. With no field to go by, a value is taken as it is.
func Spellings(fields []protoreflect.FieldDescriptor) key.Spellings {
	return func(written string) (texts []string, firstErr error) {
		values := []string{written}
		var unquoted string
		if json.Unmarshal([]byte(written), &unquoted) == nil && written[0] == '"' {
			values = []string{unquoted, written}
		}
		if len(fields) == 0 {
			return values, nil
		}
		for _, field := range fields {
			for _, value := range values {
				spelled, err := spell(field, value)
				texts, firstErr = append(texts, spelled...), cmp.Or(firstErr, err)
			}
		}
		if texts != nil {
			return texts, nil
		}
		return nil, firstErr
	}
}

func spell(field protoreflect.FieldDescriptor, value string) ([]string, error) {
	switch field.Kind() {
	case protoreflect.StringKind:
		return []string{value}, nil
	case protoreflect.BytesKind:
		return key.Base64(value)
	}
	// Whether JSON wants it quoted depends on the kind.
	holder := dynamicpb.NewMessage(field.ContainingMessage())
	for _, literal := range []string{value, strconv.Quote(value)} {
		if (protojson.UnmarshalOptions{AllowPartial: true}).Unmarshal(fmt.Appendf(nil, `{"%s": %s}`, field.JSONName(), literal), holder) == nil {
			return []string{textOf(holder, field)}, nil
		}
	}
	return nil, fmt.Errorf("the value is not one that %s, of type %v, can have", field.FullName(), field.Kind())
}
