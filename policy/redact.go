package policy

import (
	"regexp"
	"strings"
	"unicode/utf8"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/spelling"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// numberSuffix matches what follows the comma in a rate such as 1,000/s.
var numberSuffix = regexp.MustCompile(`^\d{1,3}(/\w{1,6})?$`)

// redactFieldName returns name if it resembles a field of any message in the
// schema. Any other name may be a label with the wrong indentation.
func redactFieldName(name string) string {
	if name == "<<" || numberSuffix.MatchString(name) {
		return name
	}
	messages := grpclimitv1.File_grpclimit_v1_options_proto.Messages()
	for i := range messages.Len() {
		for fieldName := range spelling.FieldNames(messages.Get(i).Fields()) {
			if spelling.IsNear(name, fieldName) {
				return name
			}
		}
	}
	return key.Redact(name)
}

// inferKeySource returns the source that the entries of a Limit imply for its labels.
func inferKeySource(limitEntries []entry) *key.Source {
	keyField, ignoreCase := "", false
	for _, e := range limitEntries {
		switch spelling.Fold(e.key.Value) {
		case "key":
			keyField = e.value.Value
		case "ignorecase":
			ignoreCase = booleans[strings.ToLower(strings.TrimSpace(e.value.Value))]
		}
	}
	return key.InferSource(keyField, ignoreCase)
}

var quotedText = regexp.MustCompile("'[^']*'|\"[^\"]*\"|`[^`]*`")

// redactSyntaxError returns the YAML library's message up to its first quotation
// of more than one character, which is source text such as the name of an alias.
func redactSyntaxError(err error) string {
	message := err.Error()
	for _, match := range quotedText.FindAllStringIndex(message, -1) {
		if utf8.RuneCountInString(message[match[0]:match[1]]) > len("'x'") {
			return strings.TrimSpace(message[:match[0]])
		}
	}
	return message
}
