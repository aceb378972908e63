package grpclimit

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	_ "github.com/grpclimit/grpclimit/examples/proto/shop/v1" // the policies in the docs name its methods
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/resolver"
)

func filesEnding(t *testing.T, suffix string) map[string]string {
	files := map[string]string{}
	RequireNoError(t, filepath.WalkDir(".", func(path string, entry fs.DirEntry, err error) error {
		if err == nil && entry.IsDir() && len(path) > 1 && path[0] == '.' {
			return filepath.SkipDir
		}
		if err != nil || !strings.HasSuffix(path, suffix) {
			return err
		}
		text, err := os.ReadFile(path)
		files[path] = string(text)
		return err
	}))
	return files
}

func TestTheDocsHoldOnlyWhatWorks(t *testing.T) {
	squeeze := func(text string) string { return strings.Join(strings.Fields(text), " ") }
	var source strings.Builder
	for _, text := range filesEnding(t, ".go") {
		source.WriteString(squeeze(text))
	}
	for page, text := range filesEnding(t, ".md") {
		for _, block := range regexp.MustCompile("(?s)```(go|yaml)\n(.*?)```").FindAllStringSubmatch(text, -1) {
			switch language, code := block[1], block[2]; {
			case language == "go" && !strings.Contains(source.String(), squeeze(code)):
				t.Errorf("%s has Go that is in no example:\n%s", page, code)
			case language == "yaml" && !strings.HasPrefix(code, "# "): // other files start with their name
				_, err := resolver.Resolve(resolver.Sources{Policy: Policy(t, code)})
				Equal(t, "a policy in "+page, err, nil)
			}
		}
		for _, link := range regexp.MustCompile(`\]\(([^:)#]+)[)#]`).FindAllStringSubmatch(text, -1) {
			_, err := os.Stat(filepath.Join(filepath.Dir(page), link[1]))
			Equal(t, "a link in "+page, err, nil)
		}
	}
}
