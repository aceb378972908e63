package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

const module = "github.com/grpclimit/grpclimit"

// run returns a command's standard output, and ends the test if it fails.
func run(t *testing.T, dir string, env []string, program string, args ...string) string {
	t.Helper()
	command, stderr := exec.CommandContext(t.Context(), program, args...), &strings.Builder{}
	command.Dir, command.Env, command.Stderr = dir, append(os.Environ(), env...), stderr
	output, err := command.Output()
	if err != nil {
		t.Fatalf("%s %q: %v\n%s%s", program, args, err, output, stderr)
	}
	return string(output)
}

// block returns the code block in a page that has the given text.
func block(t *testing.T, page, text string) string {
	t.Helper()
	markdown, err := os.ReadFile(filepath.Join("..", page))
	RequireNoError(t, err)
	for _, match := range regexp.MustCompile("(?s)```\\w*\n(.*?)```").FindAllStringSubmatch(string(markdown), -1) {
		if strings.Contains(match[1], text) {
			return match[1]
		}
	}
	t.Fatalf("%s has no code block with %q", page, text)
	return ""
}

func write(t *testing.T, path, text string) {
	RequireNoError(t, os.MkdirAll(filepath.Dir(path), 0o700))
	RequireNoError(t, os.WriteFile(path, []byte(text), 0o600))
}

const program = `package main

import (
	"context"
	"fmt"

	_ "example.com/app/gen/acme/v1"
	"github.com/grpclimit/grpclimit/interceptor"
)

func main() {
	limiter, err := interceptor.NewServer(interceptor.ServerConfig{})
	if err != nil {
		panic(err)
	}
	fmt.Println(limiter.Peek(context.Background(), "acme.v1.Accounts/Login", "ip:192.0.2.7"))
}
`

// The commands and files here are the documented ones, taken from the pages.
func TestAnOutsideModuleFollowsTheDocs(t *testing.T) {
	const page = "docs/annotations.md"
	checkout, err := filepath.Abs("..")
	RequireNoError(t, err)
	for tool, recipe := range map[string]struct{ generate, describe string }{
		"protoc": {"--go_out", "--include_imports"},
		"buf":    {"buf generate", "buf build"},
	} {
		t.Run(tool, func(t *testing.T) {
			parent := t.TempDir()
			app := filepath.Join(parent, "app")
			shell := func(script string) string { return run(t, app, nil, "sh", "-ec", script) }
			RequireNoError(t, os.Symlink(checkout, filepath.Join(parent, "grpclimit")))
			write(t, filepath.Join(app, "proto/acme/v1/accounts.proto"), block(t, page, "package acme.v1"))
			write(t, filepath.Join(app, "buf.yaml"), block(t, page, "# buf.yaml"))
			write(t, filepath.Join(app, "buf.gen.yaml"), block(t, page, "# buf.gen.yaml"))
			shell("go mod init example.com/app")
			shell(block(t, "README.md", "-replace"))
			shell(block(t, page, recipe.generate))
			write(t, filepath.Join(app, "main.go"), program)
			Contains(t, shell("go mod tidy; go run ."), "acme.v1.Accounts/Login  5}] <nil>")

			shell(block(t, page, recipe.describe))
			Contains(t, run(t, checkout, nil, "go", "run", "./cmd/grpclimit", "explain", filepath.Join(app, "api.binpb")), "acme.v1.Accounts/Login: on the default quotas, one client's calls are at most 5 in a second")
		})
	}
}

func TestTheQuickstartInstallsFromAGitURL(t *testing.T) {
	repository, home := t.TempDir(), t.TempDir()
	run(t, "..", nil, "sh", "-ec", `git ls-files -co --exclude-standard | tar -cf - -T - | tar -xf - -C "$0"
		cd "$0"; git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm test; git tag v0.0.1`, repository)
	goEnv := func(name string) string { return strings.TrimSpace(run(t, ".", nil, "go", "env", name)) }
	run(t, home, []string{
		"GIT_CONFIG_COUNT=1", "GIT_CONFIG_KEY_0=url.file://" + repository + ".insteadOf", "GIT_CONFIG_VALUE_0=https://" + module,
		"GIT_ALLOW_PROTOCOL=file", "GOPRIVATE=" + module, "GOBIN=" + home, "GOFLAGS=-modcacherw -trimpath", "GOSUMDB=off",
		// A cache of its own keeps this made-up version out of the real one, which serves the rest.
		"GOMODCACHE=" + filepath.Join(home, "modules"), "GOPROXY=file://" + goEnv("GOMODCACHE") + "/cache/download," + goEnv("GOPROXY"),
	}, "go", "install", module+"/examples/quickstart@v0.0.1")
	Contains(t, run(t, home, nil, filepath.Join(home, "quickstart")), "ResourceExhausted", "paced client")
}
