package bench

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/grpc-ecosystem/go-grpc-middleware/v2/interceptors/ratelimit"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

const serverVariable = "BENCH_SERVER"

// TestServerProcess is the server of the benchmarks in this file. It prints its
// address, and then its CPU time for each line that it reads.
func TestServerProcess(t *testing.T) {
	guard, result, _ := strings.Cut(os.Getenv(serverVariable), " ")
	if guard == "" {
		t.Skip("only benchmarks run this, as a child process")
	}
	q := map[string]quota{"admitted": generous, "refused": stingy}[result]
	var options []grpc.ServerOption
	switch guard {
	case "interceptor":
		options = byAddress.ours(t, q).ServerOptions()
	case "empty":
		options = append(options, grpc.ChainUnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
			return handler(ctx, req)
		}))
	case "shedding":
		options = Build(t, interceptor.ServerConfig{ShedOverload: true}, "").ServerOptions()
	case "middleware":
		options = append(options, grpc.ChainUnaryInterceptor(ratelimit.UnaryServerInterceptor(byAddress.glue(t, peers[0], q))))
	}
	server := grpc.NewServer(options...)
	registrar := grpc.ServiceRegistrar(server)
	if guard == "registrar" {
		var err error
		registrar, err = byAddress.ours(t, q).Registrar(server)
		RequireNoError(t, err)
	}
	testv1.RegisterEchoServer(registrar, &Echo{})
	fmt.Println(Listen(t, server))
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		var usage syscall.Rusage
		RequireNoError(t, syscall.Getrusage(syscall.RUSAGE_SELF, &usage))
		fmt.Println(usage.Utime.Nano() + usage.Stime.Nano())
	}
}

func dial(tb testing.TB, addr string) testv1.EchoClient {
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	RequireNoError(tb, err)
	tb.Cleanup(func() { conn.Close() })
	return testv1.NewEchoClient(conn)
}

// startServer runs a test as a child process, which prints its address and
// serves until its input ends.
func startServer(tb testing.TB, test string, variables ...string) (testv1.EchoClient, io.Writer, *bufio.Scanner) {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	child := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+test+"$")
	child.Env = append(os.Environ(), variables...)
	stdin, err := child.StdinPipe()
	RequireNoError(tb, err)
	stdout, err := child.StdoutPipe()
	RequireNoError(tb, err)
	RequireNoError(tb, child.Start())
	tb.Cleanup(func() {
		cancel()
		_ = child.Wait() // it was killed
	})
	lines := bufio.NewScanner(stdout)
	lines.Scan()
	return dial(tb, lines.Text()), stdin, lines
}

// wire is a server in its own process, and the CPU that it has spent on measured calls.
type wire struct {
	run   func(calls int)
	spent float64
}

func newWire(b *testing.B, guard, result string, size, callers int) *wire {
	client, stdin, lines := startServer(b, "TestServerProcess", serverVariable+"="+guard+" "+result)
	request := &testv1.Message{Data: make([]byte, size)}
	cpu := func() float64 {
		_, _ = io.WriteString(stdin, "\n")
		lines.Scan()
		nanoseconds, err := strconv.ParseFloat(lines.Text(), 64)
		RequireNoError(b, err)
		return nanoseconds
	}
	expected := map[string]codes.Code{"admitted": codes.OK, "refused": codes.ResourceExhausted}[result]
	newCall := func() func() bool {
		return func() bool {
			_, err := client.Unary(context.Background(), request)
			return status.Code(err) == expected
		}
	}
	share(200, callers, newCall)
	w := &wire{}
	w.run = func(calls int) {
		before := cpu()
		Equal(b, "calls with the wrong result", share(calls, callers, newCall), 0)
		w.spent += cpu() - before
	}
	return w
}

func measureWire(b *testing.B, name, guard, result string, size, callers int) {
	b.Run("impl="+name, func(b *testing.B) {
		w := newWire(b, guard, result, size, callers)
		b.ResetTimer()
		w.run(b.N)
		b.StopTimer()
		b.ReportMetric(w.spent/float64(b.N), "server-ns/op")
	})
}

func BenchmarkWireRefused(b *testing.B) {
	for _, c := range []struct {
		guard         string
		size, callers int
	}{{"interceptor", 16, 16}, {"registrar", 16, 16}, {"registrar", 64 << 10, 16}, {"registrar", 1 << 20, 16}, {"registrar", 16, 1}, {"registrar", 1 << 20, 1}} {
		b.Run(fmt.Sprintf("through=%s/bytes=%d/callers=%d", c.guard, c.size, c.callers), func(b *testing.B) {
			measureWire(b, ours, c.guard, "refused", c.size, c.callers)
			measureWire(b, "middleware", "middleware", "refused", c.size, c.callers)
		})
	}
}

// BenchmarkWireAdmitted gives what a limiter adds to a whole RPC. That is less than
// the machine's drift, so it and a bare server take turns of a few milliseconds.
func BenchmarkWireAdmitted(b *testing.B) {
	for _, guard := range []string{"empty", "interceptor", "shedding"} {
		for _, callers := range []int{1, 16} {
			b.Run(fmt.Sprintf("guard=%s/callers=%d/impl=%s", guard, callers, ours), func(b *testing.B) {
				guarded, bare := newWire(b, guard, "admitted", 16, callers), newWire(b, "none", "admitted", 16, callers)
				turn, calls := 50+30*callers, 0
				for ; calls < b.N; calls += turn {
					guarded.run(turn)
					bare.run(turn)
				}
				b.ReportMetric(bare.spent/float64(calls), "bare-server-ns/op")
				b.ReportMetric(100*(guarded.spent/bare.spent-1), "percent-added")
			})
		}
	}
}
