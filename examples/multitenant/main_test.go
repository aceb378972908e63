package main

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/grpclimit/grpclimit/examples/internal/demo"
	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestPlansLoginsAndTheWatchedFile(t *testing.T) {
	text, err := os.ReadFile("policy.yaml")
	RequireNoError(t, err)
	path := filepath.Join(t.TempDir(), "policy.yaml")
	RequireNoError(t, os.WriteFile(path, text, 0o600))
	server, err := newServer(t.Context(), path)
	RequireNoError(t, err)
	defer server.Stop()
	conn := demo.Connect(server)
	defer conn.Close()
	client := shopv1.NewAccountsClient(conn)
	as := func(tenant string, host int) context.Context {
		return metadata.AppendToOutgoingContext(t.Context(), "x-api-key", tenant+"-secret", "x-forwarded-for", fmt.Sprint("198.51.100.", host))
	}
	searches := func(tenant string) (err error) {
		for i := 0; i < 30 && err == nil; i++ {
			_, err = client.Search(as(tenant, 1), &shopv1.Query{})
		}
		return err
	}
	RequireNoError(t, searches("acme"))
	Equal(t, "a free tenant's limit", Refusal(t, searches("globex")).Limit, "plan")

	login := func(host int, account string) error {
		_, err := client.Login(as("acme", host), &shopv1.LoginRequest{Account: account})
		return err
	}
	for i := range 5 {
		Equal(t, "code", status.Code(login(1, fmt.Sprint("user", i))), codes.PermissionDenied)
	}
	Equal(t, "one address, many accounts", Refusal(t, login(1, "another")).Limit, "shop.v1.Accounts/Login")
	for host := range 3 {
		Equal(t, "code", status.Code(login(10+host, "alice")), codes.PermissionDenied)
	}
	Equal(t, "many addresses, one account", Refusal(t, login(20, "alice")).Limit, "failed-logins")

	raised := strings.Replace(string(text), `"tenant:initech": {rate: 50/s}`, `"tenant:globex": {rate: 900/s}`, 1)
	RequireNoError(t, os.WriteFile(path, []byte(raised), 0o600))
	WaitUntil(t, "the override applies", func() bool { return searches("globex") == nil })
}
