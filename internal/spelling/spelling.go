// Package spelling compares names as people type them.
package spelling

import (
	"fmt"
	"iter"
	"slices"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
)

// Suggest returns a sentence ending that names the valid name nearest to a
// wrong one. If none is near and they are few, it lists them all.
func Suggest(wrong string, valid iter.Seq[string]) string {
	// The cut keeps a huge name from costing more than a real one.
	wrong = strings.ToLower(wrong[:min(len(wrong), 128)])
	nearest, minDistance, names := "", 0, slices.Compact(slices.Sorted(valid))
	for _, name := range names {
		d := editDistance(wrong, strings.ToLower(name))
		if lower := strings.ToLower(name); strings.HasSuffix(lower, "."+wrong) || strings.HasSuffix(lower, "/"+wrong) {
			d = 0 // only the package or service is missing
		}
		if nearest == "" || d < minDistance {
			nearest, minDistance = name, d
		}
	}
	if nearest == "" {
		return ""
	}
	if minDistance > max(2, len(wrong)/3) && len(names) <= 16 {
		return fmt.Sprintf("; the valid names are %q", names)
	}
	return fmt.Sprintf("; the nearest valid name is %q", nearest)
}

// IsNear reports whether text is name with at most two edits, and fewer for a
// short name. Such text is a misspelling, so it is safe to quote in an error.
func IsNear(text, name string) bool {
	text, name = Fold(text), Fold(name)
	maxDistance := min(2, len(name)/2)
	return len(text) <= len(name)+maxDistance && editDistance(text, name) <= maxDistance
}

func editDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0] = i + 1
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}

var separators = strings.NewReplacer("_", "", "-", "")

// Fold makes max_wait, maxWait and max-wait one name.
func Fold(name string) string { return strings.ToLower(separators.Replace(name)) }

// FieldNames lists a message's fields, for Suggest.
func FieldNames(fields protoreflect.FieldDescriptors) iter.Seq[string] {
	return func(yield func(string) bool) {
		for i := range fields.Len() {
			if !yield(string(fields.Get(i).Name())) {
				return
			}
		}
	}
}
