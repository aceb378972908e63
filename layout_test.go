package grpclimit

import (
	"go/ast"
	"go/doc"
	"go/parser"
	"go/token"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

const module = "github.com/grpclimit/grpclimit/"

func list(t *testing.T, args ...string) []string {
	output, err := exec.Command("go", append([]string{"list"}, args...)...).Output()
	RequireNoError(t, err)
	return strings.Fields(string(output))
}

// docs/architecture.md draws this. Any package may import the schema.
var mayImport = map[string]string{
	"internal/meter": "", "internal/overload": "", "internal/notation": "", "internal/spelling": "", "internal/sketch": "", "internal/incoming": "",

	"internal/key":          "spelling store",
	"keyfunc":               "incoming key",
	"policy":                "key notation spelling",
	"internal/message":      "key",
	"internal/resolver":     "key message meter notation spelling",
	"internal/store":        "meter",
	"internal/store/memory": "meter store",
	"registry":              "store memory",
	"registry/redisstore":   "meter store memory",
	"internal/observation":  "key resolver sketch store",
	"internal/fair":         "meter sketch",
	"internal/queue":        "meter",
	"internal/concurrency":  "overload sketch",
	"internal/plan":         "concurrency fair key keyfunc message meter observation overload resolver store",
	"internal/admission":    "concurrency key memory message meter observation overload plan queue resolver spelling store",
	"internal/inspect":      "admission concurrency key meter observation overload plan resolver spelling store",

	"interceptor":        "admission incoming inspect keyfunc meter notation observation plan registry resolver store",
	"internal/overhttp":  "incoming",
	"httplimit":          "interceptor overhttp",
	"connectlimit":       "interceptor overhttp",
	"observe/logs":       "interceptor observation",
	"observe/metrics":    "interceptor observation resolver store",
	"observe/statuspage": "interceptor notation observation resolver store",
}

func TestImportsRunOneWay(t *testing.T) {
	for pkg, allowed := range mayImport {
		for _, imported := range list(t, "-f", `{{join .Imports " "}}`, "./"+pkg) {
			own, isOwn := strings.CutPrefix(imported, module)
			if isOwn && own != "proto/grpclimit/v1" && !slices.Contains(strings.Fields(allowed), path.Base(own)) {
				t.Errorf("%s imports %s", pkg, own)
			}
			if pkg == "internal/admission" && strings.HasPrefix(imported, "google.golang.org/grpc") {
				t.Errorf("the admission sequence imports %s", imported)
			}
		}
	}
}

func TestTheCoreLinksNoAdapter(t *testing.T) {
	for pkg, forbidden := range map[string][]string{"interceptor": {"go-redis", "opentelemetry", "prometheus", "connectrpc"}, "httplimit": {"connectrpc"}, "registry": {"google.golang.org"}} {
		linked := strings.Join(list(t, "-deps", "./"+pkg), " ")
		for _, name := range forbidden {
			Equal(t, pkg+" links "+name, strings.Contains(linked, name), false)
		}
	}
}

func TestZonesNeedNoFiles(t *testing.T) {
	Equal(t, "they are linked", slices.Contains(list(t, "-deps", "./interceptor"), "time/tzdata"), true)
}

func TestOnlyWhatUsersCallIsExported(t *testing.T) {
	for pkg, expected := range map[string]string{
		"registry":            "Close Config Len New Quota Registry Store",
		"registry/redisstore": "Close Config New Store",
		"connectlimit":        "AsRefusal HandlerOption WithTLS",
		"httplimit":           "Config Middleware Refuse",
		"observe/statuspage":  "New Observe Page ServeHTTP",
		"policy":              "Load Parse Watch",
		"keyfunc":             "Custom First ForwardedIP FromRequest Func GoString IsZero Join Key Metadata PeerIP Public RealIP String TLSIdentity UnixSocket VerifiedTLSIdentity",
	} {
		var files []*ast.File
		positions := token.NewFileSet()
		for _, name := range list(t, "-f", `{{join .GoFiles " "}}`, "./"+pkg) {
			file, err := parser.ParseFile(positions, filepath.Join(pkg, name), nil, 0)
			RequireNoError(t, err)
			files = append(files, file)
		}
		page, err := doc.NewFromFiles(positions, files, pkg)
		RequireNoError(t, err)
		var names []string
		funcs, values := page.Funcs, slices.Concat(page.Consts, page.Vars)
		for _, typ := range page.Types {
			names, funcs, values = append(names, typ.Name), slices.Concat(funcs, typ.Funcs, typ.Methods), slices.Concat(values, typ.Consts, typ.Vars)
		}
		for _, f := range funcs {
			names = append(names, f.Name)
		}
		for _, value := range values {
			names = append(names, value.Names...)
		}
		slices.Sort(names)
		Equal(t, pkg, strings.Join(names, " "), expected)
	}
}
