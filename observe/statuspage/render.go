package statuspage

import (
	"crypto/sha256"
	_ "embed" // for the assets
	"encoding/base64"
	"fmt"
	"hash/fnv"
	"html/template"
	"maps"
	"math"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// overridesShown keeps a page that is fetched every few seconds short. The JSON has all.
const overridesShown = 50

var (
	//go:embed assets/page.html
	markup string
	//go:embed assets/page.css
	style string
	//go:embed assets/page.js
	script string
)

var contentPolicy = fmt.Sprintf("default-src 'none'; style-src %s; script-src %s; connect-src 'self'; form-action 'self'; base-uri 'none'", allow(style), allow(script))

func allow(asset string) string {
	digest := sha256.Sum256([]byte(asset))
	return "'sha256-" + base64.StdEncoding.EncodeToString(digest[:]) + "'"
}

var pageTemplate = template.Must(template.New("page").Funcs(template.FuncMap{
	"style":  func() template.CSS { return template.CSS(style) }, //nolint:gosec // It is our own.
	"script": func() template.JS { return template.JS(script) },  //nolint:gosec // It is our own.

	"chart": newChart, "readable": readable, "number": number, "whole": whole, "percent": percent, "span": span, "id": elementID, "some": some,
	"clients": func(limiter int, limit limitReport, clients []client) clientTable {
		return clientTable{limiter, limit, clients}
	},
}).Parse(markup))

type clientTable struct {
	Limiter int
	Limit   limitReport
	Clients []client
}

var encodedText = regexp.MustCompile(`(%[89A-F][0-9A-F]|%20)+`)

// readable decodes the spaces and other scripts in a label. What cannot be seen,
// or could reorder the text around it, stays encoded.
func readable(label string) string {
	return encodedText.ReplaceAllStringFunc(label, func(encoded string) string {
		text, _ := url.PathUnescape(encoded) // the pattern has only whole escapes
		var shown strings.Builder
		for text != "" {
			r, size := utf8.DecodeRuneInString(text)
			if r != utf8.RuneError && unicode.IsPrint(r) {
				shown.WriteRune(r)
			} else {
				shown.WriteString(encoded[:3*size])
			}
			text, encoded = text[size:], encoded[3*size:]
		}
		return shown.String()
	})
}

// number keeps a decimal or two only where they matter.
func number(n float64) string {
	switch {
	case n == 0 || n >= 10:
		return whole(n + 0.5)
	case n >= 0.1:
		return strings.TrimSuffix(strconv.FormatFloat(n, 'f', 1, 64), ".0")
	}
	return strconv.FormatFloat(n, 'g', 1, 64)
}

// whole rounds down, and groups the digits.
func whole(n float64) string {
	digits := strconv.FormatFloat(math.Floor(n+1e-6), 'f', 0, 64)
	for i := len(digits) - 3; i > 0 && digits[i-1] != '-'; i -= 3 {
		digits = digits[:i] + "," + digits[i:]
	}
	return digits
}

func percent(share float64) string { return number(100*share) + "%" }

func span(s seconds) string {
	switch length := time.Duration(float64(s) * float64(time.Second)); {
	case length < 100*time.Second:
		return number(math.Ceil(float64(s))) + " s"
	case length < 100*time.Minute:
		return number(math.Round(length.Minutes())) + " min"
	case length < 48*time.Hour:
		return number(length.Hours()) + " h"
	default:
		return number(length.Hours()/24) + " days"
	}
}

// elementID names an element for the script, with none of a caller's text.
func elementID(limiter int, parts ...string) string {
	hash := fnv.New64a()
	fmt.Fprintf(hash, "%d%q", limiter, parts)
	return "e" + strconv.FormatUint(hash.Sum64(), 36)
}

func some(overrides map[string]string) []string {
	labels := slices.Sorted(maps.Keys(overrides))
	return labels[:min(len(labels), overridesShown)]
}
