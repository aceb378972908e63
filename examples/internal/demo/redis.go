package demo

import (
	"log"
	"net"
	"os/exec"
	"time"
)

// FreeAddr returns a loopback address that nothing listens on.
func FreeAddr() string {
	listener := Must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	return listener.Addr().String()
}

// StartRedis runs redis-server or valkey-server with no data, and returns once it listens.
func StartRedis(addr string) (stop func()) {
	host, port, _ := net.SplitHostPort(addr)
	for _, program := range []string{"redis-server", "valkey-server"} {
		process := exec.Command(program, "--bind", host, "--port", port, "--save", "")
		if process.Start() != nil {
			continue
		}
		for range 500 {
			if conn, err := net.Dial("tcp", addr); err == nil {
				conn.Close()
				break
			}
			time.Sleep(10 * time.Millisecond)
		}
		return func() {
			_ = process.Process.Kill()
			_ = process.Wait() // reports the kill
		}
	}
	log.Fatal("this example needs redis-server or valkey-server on the PATH")
	return nil
}
