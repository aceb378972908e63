package policy_test

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/policy"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

func TestWatch(t *testing.T) {
	dir := t.TempDir()
	in := func(name string) string { return filepath.Join(dir, name) }
	synctest.Test(t, func(t *testing.T) {
		write := func(name, text string) { RequireNoError(t, os.WriteFile(in(name), []byte(text), 0o600)) }
		named := func(name string) string { return "shared:\n- name: " + name + "\n" }
		// A ConfigMap's files are links into a folder that is swapped by renaming a link.
		publish := func(version string) {
			RequireNoError(t, os.Mkdir(in(version), 0o700))
			write(version+"/limits.yaml", named(version))
			RequireNoError(t, os.Symlink(version, in("..data_tmp")))
			RequireNoError(t, os.Rename(in("..data_tmp"), in("..data")))
		}
		var mu sync.Mutex
		var seen []string
		note := func(text string) {
			mu.Lock()
			defer mu.Unlock()
			seen = append(seen, text)
		}
		apply := func(p *grpclimitv1.Policy) error {
			name := p.GetShared()[len(p.GetShared())-1].GetName()
			if name == "forbidden" {
				return errors.New("not that one")
			}
			note(name)
			return nil
		}
		expect := func(expected ...string) {
			t.Helper()
			time.Sleep(5 * time.Second)
			mu.Lock()
			defer mu.Unlock()
			Equal(t, "reports in "+strings.Join(seen, "|"), len(seen), min(len(expected), 1))
			Contains(t, strings.Join(seen, "|"), expected...)
			seen = nil
		}

		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		RequireErrorContains(t, policy.Watch(ctx, in("limits.yaml"), apply, nil), "limits.yaml")
		publish("one")
		RequireNoError(t, os.Symlink("..data/limits.yaml", in("limits.yaml")))
		RequireNoError(t, policy.Watch(ctx, in("limits.yaml"), apply, func(err error) { note(err.Error()) }))
		expect("one")

		publish("two")
		expect("two")

		write("swap", named("renamed"))
		RequireNoError(t, os.Rename(in("swap"), in("limits.yaml")))
		expect("renamed")

		write("limits.yaml", named("half"))
		time.Sleep(600 * time.Millisecond)
		write("limits.yaml", named("half")+"- name: whole\n")
		expect("whole")

		write("limits.yaml", "shard: []")
		expect("limits.yaml: line 1")
		write("limits.yaml", named("forbidden"))
		expect("limits.yaml: not that one")
		RequireNoError(t, os.Remove(in("limits.yaml")))
		expect("no such file")
		write("limits.yaml", named("back"))
		expect("back")

		stop()
		write("limits.yaml", named("late"))
		expect()
	})
}
