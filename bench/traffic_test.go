package bench

import (
	"context"
	"encoding/binary"
	"math/rand/v2"
	"net"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// traffic is the order in which clients call.
type traffic struct {
	name     string
	clients  int // 0 means that every call is from a new one
	sequence func() sequence
}

// sequence holds its names in one string, in the order of use: a real key has
// just been read from the network, so fetching it is no cache miss.
type sequence struct {
	ids   []uint32
	names string
}

const nameLength = len("client-0123456789")

func nameOf(id uint32) string { return "client-" + strconv.FormatUint(1e9+uint64(id), 10) }

func newTraffic(name string, clients int, skewed bool) traffic {
	return traffic{name, clients, sync.OnceValue(func() sequence {
		random := rand.New(rand.NewPCG(1, 2))
		zipf := rand.NewZipf(random, 1.1, 1, uint64(clients-1))
		ids := make([]uint32, 1<<21)
		var names strings.Builder
		for i := range ids {
			if ids[i] = uint32(random.IntN(clients)); skewed {
				ids[i] = uint32(zipf.Uint64())
			}
			names.WriteString(nameOf(ids[i]))
		}
		return sequence{ids, names.String()}
	})}
}

var (
	oneKey   = newTraffic("1", 1, false)
	someKeys = newTraffic("10000", 10_000, false)
	uniform  = []traffic{oneKey, newTraffic("4000", 4000, false), newTraffic("400000", 400_000, false)}
	churning = []traffic{newTraffic("skewed", 1_000_000, true), {name: "new"}}
)

// A caller makes one goroutine's calls, and reports whether each was admitted.
type caller func(id uint32, name string) bool

// measure runs one case. Open makes the limiter and returns a maker of callers.
// Every client has called once before timing starts.
func (t traffic) measure(b *testing.B, name string, admitted bool, open func(testing.TB) func() caller) {
	b.Run("keys="+t.name, func(b *testing.B) {
		// The limiter outlives the rounds in which the testing package finds b.N.
		prepared := sync.OnceValue(func() func() caller {
			newCaller := open(b)
			for call, id := newCaller(), uint32(0); int(id) < t.clients; id++ {
				call(id, nameOf(id))
			}
			return newCaller
		})
		b.Run("impl="+name, func(b *testing.B) {
			if t.clients == 0 {
				t.run(b, admitted, open(b))
			} else {
				t.run(b, admitted, prepared())
			}
		})
	})
}

func (t traffic) run(b *testing.B, admitted bool, newCaller func() caller) {
	var order sequence
	if t.clients > 0 {
		order = t.sequence()
	}
	var goroutines atomic.Uint32
	runtime.GC()
	b.ReportAllocs()
	b.ResetTimer()
	b.RunParallel(func(pb *testing.PB) {
		call, wrong := newCaller(), 0
		for n := goroutines.Add(1) * (1<<27 + 1<<20); pb.Next(); n++ {
			id := n
			var name string
			if i := int(n) & (len(order.ids) - 1); t.clients > 0 {
				id, name = order.ids[i], order.names[i*nameLength:][:nameLength]
			} else {
				name = nameOf(n)
			}
			if call(id, name) != admitted {
				wrong++
			}
		}
		if wrong > 0 {
			b.Errorf("%d calls had the wrong result", wrong)
		}
	})
}

// incoming is a connection's context and a request as grpc-go builds them, reused for
// one client after another. Each call gets a context of its own, as it does from grpc-go.
type incoming struct {
	grpc.ServerStream
	// ctx is the connection's, and callCtx the latest call's.
	ctx, callCtx context.Context
	transport    grpc.ServerTransportStream
	ip           net.IP
	key          []string
	request      *testv1.Message
	_            [64]byte // keeps two threads' values off one cache line
}

func newIncoming() *incoming {
	in := &incoming{ip: make(net.IP, 4, 64), key: make([]string, 1, 8), request: &testv1.Message{Account: &testv1.Account{}}}
	ctx := peer.NewContext(context.Background(), &peer.Peer{Addr: &net.TCPAddr{IP: in.ip, Port: 5000}})
	ctx = metadata.NewIncomingContext(context.WithoutCancel(ctx), metadata.MD{
		":authority": {"api"}, "content-type": {"application/grpc"}, "user-agent": {"grpc-go"}, "x-api-key": in.key,
	})
	in.ctx, in.transport = ctx, &transportStream{}
	return in
}

func (in *incoming) from(id uint32, name string) context.Context {
	binary.BigEndian.PutUint32(in.ip, id)
	in.key[0], in.request.Account.Email = name, name
	in.callCtx = grpc.NewContextWithServerTransportStream(in.ctx, in.transport)
	return in.callCtx
}

func (in *incoming) Context() context.Context { return in.callCtx }
func (in *incoming) RecvMsg(any) error        { return nil }
func (in *incoming) SendMsg(any) error        { return nil }

// transportStream does for a trailer what grpc-go's own stream does.
type transportStream struct {
	grpc.ServerTransportStream
	mu      sync.Mutex
	trailer metadata.MD
	_       [64]byte
}

func (*transportStream) Method() string { return testv1.Echo_Unary_FullMethodName }

func (s *transportStream) SetTrailer(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trailer = metadata.Join(nil, md)
	return nil
}

// keepingStream is a transportStream without grpc-go's copy of the trailer.
type keepingStream struct{ transportStream }

func (s *keepingStream) SetTrailer(md metadata.MD) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.trailer = md
	return nil
}

var nextClient atomic.Uint32
