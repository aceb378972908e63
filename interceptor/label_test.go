package interceptor_test

import (
	"context"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

// subject is one client under one kind of key.
type subject struct {
	key     string
	keyFunc keyfunc.Func // for the key "client"
	ctx     context.Context
	req     any
	// natural is its label as someone who knows the value would write it.
	natural string
}

func (s subject) limiter(t *testing.T, override string) (*interceptor.Server, *Events, error) {
	limit, events := &grpclimitv1.Limit{Name: "l", Rate: "2/h", Key: s.key}, &Events{}
	if override != "" {
		limit.Overrides = map[string]*grpclimitv1.Quota{override: {Rate: "0/s"}}
	}
	limiter, err := interceptor.NewServer(config{
		Key: s.keyFunc, IgnoreAnnotations: true, Observers: []interceptor.Observer{events},
		Policy: &grpclimitv1.Policy{Methods: map[string]*grpclimitv1.Scope{Unary: {Limits: []*grpclimitv1.Limit{limit}}}},
	})
	if err == nil {
		t.Cleanup(func() { limiter.Close() })
	}
	return limiter, events, err
}

func (s subject) passes(limiter *interceptor.Server) bool {
	_, err := limiter.Unary()(s.ctx, s.req, &grpc.UnaryServerInfo{FullMethod: Unary}, func(_ context.Context, req any) (any, error) { return req, nil })
	return err == nil
}

// isReachedBy checks a label in an override, in Peek and in Reset.
func (s subject) isReachedBy(t *testing.T, label string) {
	t.Helper()
	what := fmt.Sprintf("%s, %.200q", s.key, label)
	blocking, _, err := s.limiter(t, label)
	RequireNoError(t, err)
	Equal(t, what+": passed an override of 0/s", s.passes(blocking), false)

	limiter, _, err := s.limiter(t, "")
	RequireNoError(t, err)
	s.passes(limiter)
	left := func() int {
		balances, err := limiter.Peek(t.Context(), "l", label)
		RequireNoError(t, err)
		return int(balances[0].Tokens)
	}
	Equal(t, what+": peeked", left(), 1)
	RequireNoError(t, limiter.Reset(t.Context(), "l", label))
	Equal(t, what+": after a reset", left(), 2)
}

func (s subject) rejects(t *testing.T, label string, cause ...string) {
	t.Helper()
	_, _, err := s.limiter(t, label)
	if err == nil {
		t.Fatalf("%s: the override %.200q was accepted", s.key, label)
	}
	Contains(t, err.Error(), cause...)
	limiter, _, err := s.limiter(t, "")
	RequireNoError(t, err)
	_, err = limiter.Peek(t.Context(), "l", label)
	RequireErrorContains(t, err)
	RequireErrorContains(t, limiter.Reset(t.Context(), "l", label))
}

// randomText has every sign that labels give a meaning to, but never forms an
// escape or starts as a fingerprint does.
func randomText(random *rand.Rand) string {
	pieces := []string{"a", "Z", "7", "#", "+", "%z", " ", ":", "é", "😀", "/", "\"", "@", "=", strings.Repeat("long", 40)}
	text := "x"
	for range random.IntN(6) {
		text += pieces[random.IntN(len(pieces))]
	}
	return text + "y"
}

func randomSubjects(t *testing.T, random *rand.Rand) []subject {
	tenant, user := randomText(random), randomText(random)
	address := []string{fmt.Sprintf("10.%d.0.%d", random.IntN(256), random.IntN(256)), fmt.Sprintf("2001:DB8:%x:1::%x", random.IntN(9999), random.IntN(9999))}[random.IntN(2)]
	ctx := From(address, "tenant", tenant, "user", user, "id-bin", tenant, ":authority", "API.example.com:443")
	secret, public := keyfunc.Metadata("tenant"), keyfunc.Public(keyfunc.Metadata("user"))
	subjects := []subject{
		{keyFunc: secret, natural: "tenant:" + tenant},
		{keyFunc: secret, natural: "Tenant: " + tenant},
		{keyFunc: public, natural: "user:" + user},
		{keyFunc: keyfunc.Custom("c", func(context.Context) string { return user }), natural: "c:" + user},
		{keyFunc: keyfunc.First(keyfunc.Metadata("absent"), public), natural: "user:" + user},
		{keyFunc: keyfunc.Join(secret, public), natural: "tenant:" + tenant + "+user:" + user},
		{keyFunc: keyfunc.Join(keyfunc.First(keyfunc.Metadata("absent"), keyfunc.PeerIP()), keyfunc.Join(public, secret)), natural: "ip:" + address + "+user:" + user + "+tenant:" + tenant},
		{key: "metadata:absent", natural: "ip:" + address},
		{key: "metadata:id-bin", natural: "id-bin:" + base64.StdEncoding.EncodeToString([]byte(tenant))},
		{key: "metadata::authority", natural: "host:api.example.com"},
		{key: "ip", natural: "ip:" + address},
		{key: "network", natural: "network:" + address},
	}
	kinds := &testv1.Kinds{
		Text: tenant, Data: []byte(user), Small: -1 - random.Int32N(999), Large: random.Uint64() | 1, Single: 0.1 + random.Float32(),
		Ratio: math.Pow(10, float64(random.IntN(40)-20)), Flag: true, Plan: testv1.Kinds_Plan(1 + random.IntN(2)), Present: new(int32(0)),
		Choice: &testv1.Kinds_Chosen{Chosen: random.Int64N(2)},
	}
	var written map[string]json.RawMessage
	RequireNoError(t, json.Unmarshal([]byte(protojson.Format(kinds)), &written))
	generated := &message{Kinds: kinds}
	dynamic := dynamicpb.NewMessage(generated.ProtoReflect().Descriptor())
	dynamic.Set(dynamic.Descriptor().Fields().ByName("kinds"), protoreflect.ValueOfMessage(kinds.ProtoReflect()))
	for _, name := range slices.Sorted(maps.Keys(written)) {
		value := string(written[name])
		if random.IntN(2) == 0 {
			_ = json.Unmarshal(written[name], &value) // takes the quotes off, if it has any
		}
		subjects = append(subjects, subject{key: "field:kinds." + name, req: []any{generated, dynamic}[random.IntN(2)], natural: "kinds." + name + ":" + value})
	}
	for i := range subjects {
		subjects[i].ctx = ctx
	}
	return subjects
}

func TestTheShownAndTheNaturalLabelReachOneBucket(t *testing.T) {
	for seed := range uint64(12) {
		for _, s := range randomSubjects(t, rand.New(rand.NewPCG(seed, 3))) {
			limiter, events, err := s.limiter(t, "")
			RequireNoError(t, err)
			s.passes(limiter)
			shown := events.With(interceptor.Admitted)[0].Key.String()
			s.isReachedBy(t, shown)
			s.isReachedBy(t, s.natural)

			name, value, _ := strings.Cut(shown, ":")
			s.rejects(t, "typo"+shown)
			s.rejects(t, name+":")
			s.rejects(t, name)
			if strings.HasPrefix(value, "#") && !strings.Contains(value, "+") {
				s.rejects(t, shown[:len(shown)-1], "16 hex digits")
			}
		}
	}
}

func TestLabelsThatCanNeverMatchAreErrors(t *testing.T) {
	tenant := keyfunc.Metadata("tenant")
	pair := keyfunc.Join(keyfunc.PeerIP(), tenant)
	for _, c := range []struct {
		subject
		cause string
	}{
		{subject{keyFunc: tenant, natural: "tenant:#822b33ad"}, "16 hex digits"},
		{subject{keyFunc: tenant, natural: "tenant:#zz"}, "16 hex digits"},
		{subject{keyFunc: keyfunc.Public(tenant), natural: "tenant:#822b33ad87c148a0"}, "shown by value"},
		{subject{keyFunc: pair, natural: "typo:a+wrong:b"}, `"ip:VALUE+tenant:VALUE"`},
		{subject{keyFunc: pair, natural: "tenant:acme+ip:192.0.2.7"}, `"ip:VALUE+tenant:VALUE"`},
		{subject{keyFunc: pair, natural: "ip:nowhere+tenant:acme"}, "not one IP address"},
		{subject{keyFunc: keyfunc.Join(tenant, keyfunc.Metadata("user")), natural: "tenant:a+user:b+user:c"}, "more than one"},
		{subject{key: "network", natural: "network:192.0.2.0/25"}, "/24"},
		{subject{key: "network", natural: "ip:192.0.2.7"}, `"network:"`},
		{subject{key: "ip", natural: "ip:192.0.2.7/64"}, "not one IP address"},
		{subject{key: "field:account.id", natural: "account.id:acme"}, "int64"},
		{subject{key: "field:account.id", natural: "account.id:0"}, "counted by address"},
		{subject{key: "field:kinds.plan", natural: "kinds.plan:PLAN_GOLD"}, "enum"},
	} {
		c.rejects(t, c.natural, c.cause)
	}
}

func TestValuesWithSignsInThemCanBeWrittenAsTheyAre(t *testing.T) {
	for _, value := range []string{"team#1", "50%off", "a+b@example.com"} {
		for _, f := range []keyfunc.Func{keyfunc.Metadata("tenant"), keyfunc.Public(keyfunc.Metadata("tenant"))} {
			subject{keyFunc: f, ctx: From("192.0.2.7", "tenant", value)}.isReachedBy(t, "tenant:"+value)
		}
	}
}
