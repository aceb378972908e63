package main

import (
	"testing"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	shopv1 "github.com/grpclimit/grpclimit/examples/proto/shop/v1"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
)

func TestEachUserHasABudget(t *testing.T) {
	server, limiter := newServer()
	defer limiter.Close()
	client := shopv1.NewAccountsClient(Connect(t, server))
	search := func(token string) codes.Code {
		_, err := client.Search(metadata.AppendToOutgoingContext(t.Context(), "authorization", "Bearer "+token), &shopv1.Query{})
		return status.Code(err)
	}
	for _, expected := range []codes.Code{codes.OK, codes.OK, codes.ResourceExhausted} {
		Equal(t, "alice", search("alice-token"), expected)
	}
	Equal(t, "bob", search("bob-token"), codes.OK)
	Equal(t, "a stranger", search("guess"), codes.Unauthenticated)
}
