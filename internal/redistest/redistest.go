// Package redistest starts real Redis and Valkey servers on free loopback
// ports, for tests and benchmarks.
package redistest

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/grpclimit/grpclimit/internal/grpctest"
)

// Programs returns those of redis-server and valkey-server that are installed.
// With neither it skips the test, or fails it if GRPCLIMIT_NEED_REDIS is set.
func Programs(t testing.TB) (programs []string) {
	t.Helper()
	for _, name := range []string{"redis-server", "valkey-server"} {
		if _, err := exec.LookPath(name); err == nil {
			programs = append(programs, name)
		}
	}
	if len(programs) == 0 && os.Getenv("GRPCLIMIT_NEED_REDIS") != "" {
		t.Fatal("neither redis-server nor valkey-server is installed")
	}
	if len(programs) == 0 {
		t.Skip(`neither redis-server nor valkey-server is installed; "make test" installs one`)
	}
	return programs
}

// Server is one process, which is killed when the test ends.
type Server struct {
	Addr, Port string
	// Admin is a connection for the test's own commands.
	Admin *redis.Client

	t       testing.TB
	command []string
	process *exec.Cmd
}

// Ports are taken in turn from below those that the kernel hands out, so that no
// other test gets that of a server which is starting, or is down.
var (
	firstPort  = rand.Uint32N(20_000)
	portsTaken atomic.Uint32
)

// FreePort returns a port that nothing listens on.
func FreePort(t testing.TB) (port string) {
	grpctest.WaitUntil(t, "a port is free", func() bool {
		port = strconv.Itoa(int(10_000 + (firstPort+portsTaken.Add(1))%20_000))
		listener, err := net.Listen("tcp", "127.0.0.1:"+port)
		return err == nil && listener.Close() == nil
	})
	return port
}

// Start runs a program, or with "" the first that is installed, with these
// lines in its configuration.
func Start(t testing.TB, program string, config ...string) *Server {
	t.Helper()
	if program == "" {
		program = Programs(t)[0]
	}
	dir, port := t.TempDir(), FreePort(t)
	file := filepath.Join(dir, "server.conf")
	s := &Server{Addr: "127.0.0.1:" + port, Port: port, t: t, command: []string{program, file}}
	if len(config) > 0 && strings.HasPrefix(config[0], "sentinel") {
		s.command = append(s.command, "--sentinel")
	} else {
		config = append(config, `save ""`, "repl-diskless-sync-delay 0")
	}
	config = append(config, "bind 127.0.0.1", "port "+port, "dir "+strconv.Quote(dir))
	grpctest.RequireNoError(t, os.WriteFile(file, []byte(strings.Join(config, "\n")+"\n"), 0o600))
	s.Admin = redis.NewClient(&redis.Options{Addr: s.Addr})
	t.Cleanup(func() {
		s.Admin.Close()
		s.Kill()
	})
	s.Restart()
	return s
}

// Restart starts a killed server again, empty, on the same port.
func (s *Server) Restart() {
	s.t.Helper()
	s.process = exec.Command(s.command[0], s.command[1:]...)
	grpctest.RequireNoError(s.t, s.process.Start())
	grpctest.WaitUntil(s.t, "the server listens", func() bool {
		conn, err := net.Dial("tcp", s.Addr)
		return err == nil && conn.Close() == nil
	})
}

// Kill ends the process at once, if it runs.
func (s *Server) Kill() {
	if s.process != nil {
		_ = s.process.Process.Kill()
		_ = s.process.Wait() // reports the kill
		s.process = nil
	}
}

// Freeze stops the process with its connections open.
func (s *Server) Freeze() { grpctest.RequireNoError(s.t, s.process.Process.Signal(syscall.SIGSTOP)) }

// Thaw undoes Freeze.
func (s *Server) Thaw() { grpctest.RequireNoError(s.t, s.process.Process.Signal(syscall.SIGCONT)) }

// Do runs a command that must succeed, and returns its reply as text.
func (s *Server) Do(args ...any) string {
	s.t.Helper()
	reply, err := s.Admin.Do(context.Background(), args...).Result()
	grpctest.RequireNoError(s.t, err)
	return fmt.Sprint(reply)
}

// Info returns the number that follows prefix in the server's INFO, or 0.
func (s *Server) Info(prefix string) (number float64) {
	_, rest, _ := strings.Cut(s.Do("info", "all"), prefix)
	_, _ = fmt.Sscanf(rest, "%f", &number)
	return number
}

// StartCluster runs three primaries that share the slots.
func StartCluster(t testing.TB, program string) (nodes []*Server, addrs []string) {
	t.Helper()
	var firstBus string
	for i := range 3 {
		bus := FreePort(t)
		node := Start(t, program, "cluster-enabled yes", "cluster-port "+bus, "cluster-require-full-coverage no")
		node.Do("cluster", "addslotsrange", i*16384/3, (i+1)*16384/3-1)
		node.Do("cluster", "set-config-epoch", i+1)
		if i == 0 {
			firstBus = bus
		} else {
			node.Do("cluster", "meet", "127.0.0.1", nodes[0].Port, firstBus)
		}
		nodes, addrs = append(nodes, node), append(addrs, node.Addr)
	}
	for _, node := range nodes {
		grpctest.WaitUntil(t, "the cluster forms", func() bool {
			info := node.Do("cluster", "info")
			return strings.Contains(info, "cluster_state:ok") && strings.Contains(info, "cluster_slots_ok:16384")
		})
	}
	return nodes, addrs
}
