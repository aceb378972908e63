package policy

import (
	"bytes"
	"encoding/json"
	"fmt"

	"go.yaml.in/yaml/v4"
)

// jsonReader makes of JSON the nodes that YAML would give. YAML's parser reads
// most JSON, but not its escaped emoji, for one.
type jsonReader struct {
	data    []byte
	decoder *json.Decoder
	// line is that of the byte at offset.
	line, offset int
}

// readJSON needs valid JSON, which bounds its depth.
func readJSON(data []byte) *yaml.Node {
	r := &jsonReader{data: data, decoder: json.NewDecoder(bytes.NewReader(data)), line: 1}
	r.decoder.UseNumber()
	return r.value()
}

func (r *jsonReader) value() *yaml.Node {
	token, _ := r.decoder.Token()
	end := int(r.decoder.InputOffset())
	r.line, r.offset = r.line+bytes.Count(r.data[r.offset:end], []byte("\n")), end
	node := &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Line: r.line}
	switch token {
	case nil:
		node.Tag = "!!null"
	case json.Delim('{'):
		node.Kind, node.Content = yaml.MappingNode, r.items()
	case json.Delim('['):
		node.Kind, node.Content = yaml.SequenceNode, r.items()
	default:
		node.Value = fmt.Sprint(token)
	}
	return node
}

func (r *jsonReader) items() (items []*yaml.Node) {
	for r.decoder.More() {
		items = append(items, r.value())
	}
	_, _ = r.decoder.Token() // the closing bracket
	return items
}
