// Package message reads what limits need from a request or a message, of any
// type that gRPC can carry.
package message

import (
	"fmt"
	"net/http"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/protoadapt"
)

// Bytes stands for a message of which only the size is known.
type Bytes int

// Size fails on a type it cannot measure, or a BYTES limit would admit it free.
func Size(message any) (int, error) {
	switch m := message.(type) {
	case nil:
		return 0, nil
	case Bytes:
		return int(m), nil
	case *http.Request: // its body is counted as it is read
		return 0, nil
	case proto.Message:
		return proto.Size(m), nil
	case interface{ Size() int }:
		return m.Size(), nil
	case protoadapt.MessageV1:
		return proto.Size(protoadapt.MessageV2Of(m)), nil
	case []byte:
		return len(m), nil
	case *[]byte:
		return len(*m), nil
	}
	return 0, fmt.Errorf("a limit on bytes cannot measure a %T: give it a Size() int method", message)
}
