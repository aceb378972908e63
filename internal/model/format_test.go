package model

import (
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"
)

// constantNames maps the values of this package's constants to their names.
var constantNames = map[any]string{
	Server: "Server", Shared: "Shared", Service: "Service", Unary: "Unary", OtherUnary: "OtherUnary",
	ClientStream: "ClientStream", ServerStream: "ServerStream", Bidi: "Bidi", UnknownMethod: "UnknownMethod",
	ByClient: "ByClient", ByIP: "ByIP", ByNetwork: "ByNetwork", ByMetadata: "ByMetadata", ByField: "ByField", Global: "Global",
	Calendar: "Calendar", Sliding: "Sliding", InFlight: "InFlight", AcrossReplicas: "AcrossReplicas",
	Messages: "Messages", Bytes: "Bytes", Custom: "Custom", ResponseMessages: "ResponseMessages", ResponseBytes: "ResponseBytes",
	Unlimited: "Unlimited", NoWait: "NoWait",
}

// formatScenario returns s as a Go expression, with one action on each line.
func formatScenario(s Scenario) string {
	var text strings.Builder
	fmt.Fprintf(&text, "Scenario{\n\tConfig: %s,\n\tPolicy: %s,\n\tActions: []Action{\n", formatValue(reflect.ValueOf(s.Config), true), formatValue(reflect.ValueOf(s.Policy), true))
	for _, a := range s.Actions {
		fmt.Fprintf(&text, "\t\t%s,\n", formatValue(reflect.ValueOf(a), false))
	}
	return text.String() + "\t},\n}"
}

// formatValue leaves out zero fields. hasType is false where Go infers the type of a composite literal.
func formatValue(v reflect.Value, hasType bool) string {
	var parts []string
	switch v.Kind() {
	case reflect.Pointer:
		return "&" + formatValue(v.Elem(), true)
	case reflect.Struct:
		for i := range v.NumField() {
			if field := v.Field(i); !field.IsZero() && (field.Kind() != reflect.Slice || field.Len() > 0) {
				parts = append(parts, v.Type().Field(i).Name+": "+formatValue(field, true))
			}
		}
	case reflect.Slice:
		for i := range v.Len() {
			parts = append(parts, formatValue(v.Index(i), false))
		}
	case reflect.Map:
		for key, value := range v.Seq2() {
			parts = append(parts, formatValue(key, false)+": "+formatValue(value, false))
		}
		slices.Sort(parts)
	default:
		return formatScalar(v.Interface())
	}
	literal := "{" + strings.Join(parts, ", ") + "}"
	if hasType {
		return strings.ReplaceAll(v.Type().String(), "model.", "") + literal
	}
	return literal
}

func formatScalar(value any) string {
	if name, ok := constantNames[value]; ok {
		return name
	}
	switch value := value.(type) {
	case string:
		return strconv.Quote(value)
	case time.Duration:
		for i, unit := range []time.Duration{time.Hour, time.Minute, time.Second, time.Millisecond} {
			name := []string{"time.Hour", "time.Minute", "time.Second", "time.Millisecond"}[i]
			if value == unit {
				return name
			}
			if value%unit == 0 {
				return fmt.Sprintf("%d * %s", value/unit, name)
			}
		}
		return strconv.FormatInt(int64(value), 10)
	}
	return fmt.Sprint(value)
}

func (f *failure) String() string {
	var text strings.Builder
	fmt.Fprintf(&text, "failed check: %s\n%s\n", f.check, f.detail)
	for _, line := range f.trace {
		fmt.Fprintf(&text, "%12v  %s\n", line.at, fmt.Sprintf(line.format, line.values...))
	}
	return text.String()
}
