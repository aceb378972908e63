package interceptor_test

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	"github.com/grpclimit/grpclimit/registry"
)

func TestAFloodCostsOtherNetworksUnderOnePercent(t *testing.T) {
	for name, flooder := range map[string]func(i int) context.Context{
		"new /64s from one /32":        func(i int) context.Context { return From(fmt.Sprintf("2001:db8:%x:%x::1", i>>16, i&0xffff)) },
		"keys invented at one address": func(i int) context.Context { return From("203.0.113.5", "k", strconv.Itoa(i)) },
	} {
		synctest.Test(t, func(t *testing.T) {
			l := NewLimiter(t, config{Store: newRegistry(t, registry.Config{MaxKeys: 16_384}), Key: keyfunc.First(keyfunc.Metadata("k"), keyfunc.PeerIP())}, ServerLimits("{rate: 5/m}"))
			sent, refused := 0, 0
			visit := func(group int) {
				for i := range 1000 {
					refused += 2 - l.Passes(From(fmt.Sprintf("10.%d.%d.%d", group, i>>8, i&255)), Unary, 2)
				}
			}
			visit(0)
			for round := range 3 {
				time.Sleep(25 * time.Second)
				for range 25_000 {
					sent++
					_ = l.Call(flooder(sent), Unary)
				}
				visit(0)
				visit(1 + round)
			}
			if refused > 140 {
				t.Errorf("%s: %d of 14,000 calls were refused", name, refused)
			}
		})
	}
}

func TestAFloodLeavesNoDebtInOverflowBuckets(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		shared := newRegistry(t, registry.Config{MaxKeys: 100})
		l := NewLimiter(t, config{Store: shared, Key: keyfunc.Metadata("k")}, ServerLimits("{name: rows, rate: 10/m, unit: CUSTOM}"))
		var admitted []context.Context
		for i := range 10_000 {
			RequireNoError(t, l.Handle(From("203.0.113.5", "k", strconv.Itoa(i)), Unary, &message{}, func(ctx context.Context) { admitted = append(admitted, ctx) }))
		}
		for _, ctx := range admitted {
			RequireNoError(t, interceptor.Charge(ctx, "rows", 500))
		}
		time.Sleep(time.Hour)
		Equal(t, "keys", shared.Len(), 0)
		for i := range 1000 {
			l.Expect(From("203.0.113.5", "k", fmt.Sprint("new", i)), 1, 1)
		}
	})
}

func TestPacedStreamsHoldLittleMemory(t *testing.T) {
	addr := Listen(t, NewServer(&Echo{}, Build(t, config{}, ServerLimits("{rate: 1MiB/s, unit: BYTES}")).ServerOptions()...))
	conn, err := grpc.NewClient(addr, grpc.WithTransportCredentials(insecure.NewCredentials()))
	RequireNoError(t, err)
	defer conn.Close()
	ctx, cancel := context.WithCancel(t.Context())
	before, chunk := LiveHeap(), &message{Data: make([]byte, 16<<10)}
	var senders sync.WaitGroup
	for range 100 {
		senders.Go(func() {
			stream, err := testv1.NewEchoClient(conn).ClientStream(ctx)
			for sent := 0; err == nil && sent < 1000; sent++ {
				err = stream.Send(chunk)
			}
		})
	}
	time.Sleep(2 * time.Second)
	if held := (LiveHeap() - before) >> 20; held > 150 {
		t.Errorf("100 streams hold %d MiB", held)
	}
	cancel()
	senders.Wait()
}

func TestRefusalsAndOpenStreamsKeepNoOldPolicyAlive(t *testing.T) {
	var overrides strings.Builder
	for i := range 1000 {
		fmt.Fprintf(&overrides, "'ip:10.0.%d.%d': {rate: 9/s},", i>>8, i&255)
	}
	policy := Policy(t, ServerLimits("{name: a, rate: 1/h, overrides: {"+overrides.String()+"}}, {name: b, rate: 1e6/s, unit: MESSAGES}, {name: c, max_in_flight: 999}, {name: d, rate: 9/s, unit: CUSTOM}"))
	l := NewLimiter(t, config{}, "")
	var open []*interceptor.Grant
	churn := func(from int) int {
		for i := range 25 {
			RequireNoError(t, l.Update(policy))
			client := From(fmt.Sprint("192.0.2.", from+i))
			grant, err := l.Admit(client, Unary, nil)
			RequireNoError(t, err)
			RequireNoError(t, grant.Received(&message{}))
			open = append(open, grant)
			l.Expect(client, 1, 0)
		}
		return LiveHeap()
	}
	if first, second := churn(0), churn(100); second-first > 400_000 {
		t.Errorf("the heap grew by %d bytes", second-first)
	}
	for _, grant := range open {
		grant.Done(nil)
	}
}
