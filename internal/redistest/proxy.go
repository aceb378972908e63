package redistest

import (
	"bufio"
	"bytes"
	"context"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/grpclimit/grpclimit/internal/grpctest"
)

// Proxy serves on a free loopback port until the test ends, and returns its address.
func Proxy(t testing.TB, serve func(client net.Conn)) string {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	grpctest.RequireNoError(t, err)
	t.Cleanup(func() { listener.Close() })
	go func() {
		for client, err := listener.Accept(); err == nil; client, err = listener.Accept() {
			go func() {
				defer client.Close()
				serve(client)
			}()
		}
	}()
	return listener.Addr().String()
}

// Distant returns an address of the server that adds a round trip, give or take jitter.
func (s *Server) Distant(roundTrip, jitter time.Duration) string {
	return Proxy(s.t, func(client net.Conn) {
		server, err := net.Dial("tcp", s.Addr)
		if err != nil {
			return
		}
		go delay(server, client, roundTrip/2, jitter/2)
		delay(client, server, roundTrip/2, jitter/2)
	})
}

func delay(to, from net.Conn, by, jitter time.Duration) {
	type packet struct {
		data []byte
		due  time.Time
	}
	packets := make(chan packet, 1024)
	go func() {
		defer close(packets)
		for buffer := make([]byte, 1<<16); ; {
			n, err := from.Read(buffer)
			if err != nil {
				return
			}
			packets <- packet{bytes.Clone(buffer[:n]), time.Now().Add(by - jitter + rand.N(2*jitter+1))}
		}
	}()
	for p := range packets {
		time.Sleep(time.Until(p.due))
		_, _ = to.Write(p.data) // its reader sees the failure too
	}
	to.Close()
}

// Sharding returns the address of a proxy that sends each script to the backend
// of its first key, as Envoy and twemproxy do, with or without hash tags.
func Sharding(t testing.TB, hashTags bool, backends ...*Server) string {
	return Proxy(t, func(client net.Conn) {
		for reader := bufio.NewReader(client); ; {
			args, err := readCommand(reader)
			if err != nil {
				return
			}
			if name, _ := args[0].(string); !strings.HasPrefix(strings.ToLower(name), "eval") {
				fmt.Fprint(client, "-ERR unknown command\r\n")
				continue
			}
			key, _ := args[3].(string)
			if _, tagged, ok := strings.Cut(key, "{"); ok && hashTags {
				key, _, _ = strings.Cut(tagged, "}")
			}
			reply, err := backends[int(crc32.ChecksumIEEE([]byte(key))>>8)%len(backends)].Admin.Do(context.Background(), args...).Result()
			if text, isText := reply.(string); isText {
				fmt.Fprintf(client, "$%d\r\n%s\r\n", len(text), text)
			} else if err != nil {
				fmt.Fprintf(client, "-%v\r\n", err)
			} else {
				fmt.Fprintf(client, ":%d\r\n", reply)
			}
		}
	})
}

func readCommand(reader *bufio.Reader) (args []any, err error) {
	var count, length int
	if _, err := fmt.Fscanf(reader, "*%d\r\n", &count); err != nil {
		return nil, err
	}
	for range count {
		if _, err := fmt.Fscanf(reader, "$%d\r\n", &length); err != nil {
			return nil, err
		}
		arg := make([]byte, length+2)
		if _, err := io.ReadFull(reader, arg); err != nil {
			return nil, err
		}
		args = append(args, string(arg[:length]))
	}
	return args, nil
}
