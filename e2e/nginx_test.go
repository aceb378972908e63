package e2e

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// dial connects from a loopback address of the test's choice.
func dial(t *testing.T, from, to string, options ...grpc.DialOption) *grpc.ClientConn {
	dialer := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	conn, err := grpc.NewClient("passthrough:///"+to, append([]grpc.DialOption{
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithContextDialer(func(ctx context.Context, addr string) (net.Conn, error) { return dialer.DialContext(ctx, "tcp", addr) }),
	}, options...)...)
	RequireNoError(t, err)
	t.Cleanup(func() { conn.Close() })
	return conn
}

func startNginx(t *testing.T, upstream, directive string) (addr string) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	RequireNoError(t, err)
	addr, dir := listener.Addr().String(), t.TempDir()
	listener.Close()
	write(t, filepath.Join(dir, "nginx.conf"), fmt.Sprintf(`daemon off; master_process off; pid nginx.pid; error_log stderr;
		events {}
		http {
			access_log off;
			client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
			server { listen %s http2; location / { %s grpc_pass grpc://%s; } }
		}`, addr, directive, upstream))
	nginx := exec.Command("nginx", "-p", dir, "-c", "nginx.conf", "-e", "stderr")
	RequireNoError(t, nginx.Start())
	t.Cleanup(func() {
		_ = nginx.Process.Kill()
		_ = nginx.Wait() // reports the kill
	})
	WaitUntil(t, "nginx listens", func() bool {
		conn, err := net.Dial("tcp", addr)
		return err == nil && conn.Close() == nil
	})
	return addr
}

func TestBehindNginxAClientCannotChooseItsAddress(t *testing.T) {
	page, err := os.ReadFile("../docs/keys.md")
	RequireNoError(t, err)
	documented := regexp.MustCompile("grpc_set_header [^;]+;").Find(page)
	// Without the documented line, nginx passes on whatever a caller wrote.
	for directive, expected := range map[string]int{string(documented): 1, "": 10} {
		limiter := Build(t, interceptor.ServerConfig{IP: keyfunc.ForwardedIP(netip.MustParsePrefix("127.0.0.1/32"))}, ServerLimits("{rate: 1/h}"))
		proxy := startNginx(t, Listen(t, NewServer(&Echo{}, limiter.ServerOptions()...)), directive)
		for n, from := range []string{"127.0.0.2", "127.0.0.3"} {
			client, passed := testv1.NewEchoClient(dial(t, from, proxy)), 0
			for i := range 10 {
				_, err := client.Unary(metadata.AppendToOutgoingContext(t.Context(), "x-forwarded-for", fmt.Sprintf("203.0.113.%d", 10*n+i)), &testv1.Message{})
				if err == nil {
					passed++
				} else {
					Refusal(t, err)
				}
			}
			Equal(t, fmt.Sprintf("passed from %s with %q", from, directive), passed, expected)
		}
	}
}
