package message

import (
	"strings"
	"sync"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"
)

// newReflectedReader reads through protobuf's reflection. One Go type can hold
// many message types, as dynamicpb's does.
func newReflectedReader(path string) reader {
	var readers sync.Map // by protoreflect.MessageDescriptor
	return func(req any) string {
		request, ok := req.(proto.Message)
		if !ok {
			return ""
		}
		message := request.ProtoReflect()
		descriptor := message.Descriptor()
		known, ok := readers.Load(descriptor)
		if !ok {
			known, _ = readers.LoadOrStore(descriptor, newFieldReader(descriptor, path))
		}
		read, _ := known.(fieldReader)
		return read(message)
	}
}

// fieldReader returns "" for a field that is unset, or that the type lacks.
type fieldReader func(protoreflect.Message) string

func newFieldReader(descriptor protoreflect.MessageDescriptor, path string) fieldReader {
	name, rest, nested := strings.Cut(path, ".")
	field := descriptor.Fields().ByName(protoreflect.Name(name))
	switch {
	case field == nil, field.Cardinality() == protoreflect.Repeated, nested != (field.Message() != nil):
		return func(protoreflect.Message) string { return "" }
	case nested:
		inner := newFieldReader(field.Message(), rest)
		return func(m protoreflect.Message) string { return inner(m.Get(field).Message()) }
	}
	return func(m protoreflect.Message) string { return textOf(m, field) }
}

// textOf is a field's value as a key. Stored keys depend on it.
func textOf(m protoreflect.Message, field protoreflect.FieldDescriptor) string {
	switch {
	case !m.Has(field):
		return ""
	case field.Kind() == protoreflect.BytesKind:
		return string(m.Get(field).Bytes())
	}
	return m.Get(field).String()
}
