package message

import (
	"context"
	"reflect"
	"slices"
	"strconv"
	"strings"
)

// tagReader reads a field through the `protobuf` tags of generated structs. It
// writes each kind of value as protobuf's reflection does.
type tagReader func(reflect.Value) string

// newTagReader returns nil if the tags do not lead to a single value.
func newTagReader(typ reflect.Type, path string) tagReader {
	switch {
	case typ.Kind() == reflect.Pointer && path == "":
		return indirect(newScalarReader(typ.Elem(), true))
	case typ.Kind() == reflect.Pointer:
		return indirect(newTagReader(typ.Elem(), path))
	case path == "":
		return newScalarReader(typ, false)
	case typ.Kind() != reflect.Struct:
		return nil
	}
	name, rest, _ := strings.Cut(path, ".")
	var oneofs []int
	for field := range typ.Fields() {
		index, tag := field.Index[0], strings.Split(field.Tag.Get("protobuf"), ",")
		if field.IsExported() && field.Tag.Get("protobuf_oneof") != "" {
			oneofs = append(oneofs, index)
		}
		if !field.IsExported() || !slices.Contains(tag, "name="+name) {
			continue
		}
		read := newTagReader(field.Type, rest)
		if rest == "" && slices.Contains(tag, "oneof") && field.Type.Kind() != reflect.Pointer {
			read = newScalarReader(field.Type, true)
		}
		if read == nil {
			return nil
		}
		return func(v reflect.Value) string { return read(v.Field(index)) }
	}
	if oneofs == nil {
		return nil
	}
	return oneofReader(oneofs, path)
}

func indirect(read tagReader) tagReader {
	if read == nil {
		return nil
	}
	return func(v reflect.Value) string {
		if v.IsNil() {
			return ""
		}
		return read(v.Elem())
	}
}

// oneofReader looks in the wrappers that the fields hold, whose types only a value shows.
func oneofReader(fields []int, path string) tagReader {
	inWrapper := Field(path)
	return func(v reflect.Value) string {
		for _, index := range fields {
			if wrapper := v.Field(index).Interface(); wrapper != nil {
				if text := inWrapper(context.Background(), wrapper); text != "" {
					return text
				}
			}
		}
		return ""
	}
}

// newScalarReader takes a zero for unset, unless the field has presence of its own.
func newScalarReader(typ reflect.Type, present bool) tagReader {
	var format tagReader
	switch zero := reflect.Zero(typ); {
	case typ.Kind() == reflect.String:
		return reflect.Value.String
	case typ.Kind() == reflect.Slice && typ.Elem().Kind() == reflect.Uint8:
		return func(v reflect.Value) string { return string(v.Bytes()) }
	case zero.CanInt():
		format = func(v reflect.Value) string { return strconv.FormatInt(v.Int(), 10) }
	case zero.CanUint():
		format = func(v reflect.Value) string { return strconv.FormatUint(v.Uint(), 10) }
	case zero.CanFloat():
		format = func(v reflect.Value) string { return strconv.FormatFloat(v.Float(), 'g', -1, typ.Bits()) }
	case typ.Kind() == reflect.Bool:
		format = func(v reflect.Value) string { return strconv.FormatBool(v.Bool()) }
	default:
		return nil
	}
	return func(v reflect.Value) string {
		if !present && v.IsZero() {
			return ""
		}
		return format(v)
	}
}
