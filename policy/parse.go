// Package policy reads rate limit policy from files, and follows their changes.
package policy

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"
	"time"

	"go.yaml.in/yaml/v4"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/grpclimit/grpclimit/internal/notation"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// maxFileSize is some ten times what 10,000 methods take.
const maxFileSize = 8 << 20

// laterVersion finds a %YAML 1.2 directive, which the parser knows only as 1.1.
// The versions differ in how scalars are typed, and a policy's are all read as text.
var laterVersion = regexp.MustCompile(`^((?:\x{FEFF})?(?:\s|#.*\n)*%YAML[ \t]+1\.)2`)

var errEmpty = errors.New("the policy is empty: write {} for one that adds no limits")

// Load reads the policy file at path, as [Parse] does. Errors name the file.
func Load(path string) (*grpclimitv1.Policy, error) {
	data, err := readFile(path)
	if err != nil {
		return nil, err
	}
	return parseFile(path, data)
}

// readFile reads enough of a file for Parse to see that it is too large.
func readFile(path string) ([]byte, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return io.ReadAll(io.LimitReader(file, maxFileSize+1))
}

func parseFile(path string, data []byte) (*grpclimitv1.Policy, error) {
	p, err := Parse(data)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return p, nil
}

// Parse reads a policy in YAML or JSON. An unknown or repeated field, a bad
// rate and an empty file are errors that give the line. Names of methods, keys and
// limits are checked by the limiter that takes the policy. An error shows an override's
// label with a fingerprint in place of its value, unless that is an address.
//
// Further documents, each after a "---", may have only overrides. For as long
// as they last, theirs replace earlier ones for the same limit and client.
//
// A policy may have 8 MiB. With its aliases expanded it may have 16 MiB of text
// in 1,000,000 values.
func Parse(data []byte) (*grpclimitv1.Policy, error) {
	if len(data) > maxFileSize {
		return nil, fmt.Errorf("the policy is larger than %d MiB", maxFileSize>>20)
	}
	roots, err := documents(data)
	if err != nil {
		return nil, err
	}
	n := new(normalizer)
	p, err := n.policy(roots[0])
	if err != nil {
		return nil, err
	}
	var added [][]*grpclimitv1.Override
	for _, root := range roots[1:] {
		later, err := n.policy(root)
		if err == nil && !proto.Equal(later, &grpclimitv1.Policy{Overrides: later.GetOverrides()}) {
			err = fmt.Errorf("line %d: a second document may have only overrides: move the rest to the first", root.Line)
		}
		if err != nil {
			return nil, err
		}
		added = append(added, later.GetOverrides())
	}
	if len(added) > 0 {
		p.Overrides = latestOverrides(append([][]*grpclimitv1.Override{p.GetOverrides()}, added...))
	}
	return p, nil
}

func (n *normalizer) policy(root *yaml.Node) (*grpclimitv1.Policy, error) {
	p := &grpclimitv1.Policy{}
	object, err := n.message(root, p.ProtoReflect().Descriptor(), "")
	if err != nil {
		return nil, err
	}
	canonical, err := json.Marshal(object)
	if err != nil {
		return nil, err
	}
	return p, protojson.Unmarshal(canonical, p)
}

// latestOverrides drops each entry that one in a later document outlasts. Of those
// that are left for a client, the one that ends first applies, and so the latest.
func latestOverrides(byDocument [][]*grpclimitv1.Override) []*grpclimitv1.Override {
	idOf := func(o *grpclimitv1.Override) [3]string { return [3]string{o.GetLimit(), o.GetScope(), o.GetClient()} }
	endOf := func(o *grpclimitv1.Override) time.Time {
		end, _ := notation.ParseMoment(o.GetUntil()) // it is valid or empty
		return end
	}
	lastEnds := map[[3]string]time.Time{}
	isOutlasted := func(o *grpclimitv1.Override) bool {
		end, found := lastEnds[idOf(o)]
		return found && notation.CompareEnds(endOf(o), end) <= 0
	}
	for i, overrides := range slices.Backward(byDocument) {
		byDocument[i] = slices.DeleteFunc(overrides, isOutlasted)
		for _, o := range byDocument[i] {
			if !isOutlasted(o) {
				lastEnds[idOf(o)] = endOf(o)
			}
		}
	}
	return slices.Concat(byDocument...)
}

// documents returns at least one, and ignores those with nothing in them, as after a closing "---".
func documents(data []byte) (roots []*yaml.Node, err error) {
	text := bytes.TrimPrefix(data, []byte("\uFEFF"))
	if first := json.NewDecoder(bytes.NewReader(text)); bytes.HasPrefix(bytes.TrimSpace(text), []byte("{")) && first.Decode(new(json.RawMessage)) == nil {
		end := first.InputOffset()
		roots, data = append(roots, readJSON(text[:end])), append(bytes.Repeat([]byte("\n"), bytes.Count(text[:end], []byte("\n"))), bytes.TrimLeft(text[end:], " \t")...)
	}
	data = laterVersion.ReplaceAll(data, []byte("${1}1"))
	for decoder := yaml.NewDecoder(bytes.NewReader(data)); ; {
		var document yaml.Node
		switch err := decoder.Decode(&document); {
		case errors.Is(err, io.EOF) && roots == nil:
			return nil, errEmpty
		case errors.Is(err, io.EOF):
			return roots, nil
		case err != nil:
			return nil, fmt.Errorf("%s (not valid YAML or JSON: look for a wrong indent or a tab in one, a non-breaking space or a missing quote)", redactSyntaxError(err))
		case !isNull(document.Content[0]):
			roots = append(roots, document.Content[0])
		}
	}
}

func isNull(node *yaml.Node) bool { return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null" }
