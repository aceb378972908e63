package keyfunc

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"reflect"
	"runtime"
	"sync"
	"weak"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"

	"github.com/grpclimit/grpclimit/internal/key"
)

// TLSIdentity uses the client's certificate, if crypto/tls verified it: its
// first URI (such as a SPIFFE ID), or else DNS name, email address or subject.
// Credentials that verify in a callback need [VerifiedTLSIdentity].
func TLSIdentity() Func {
	return certified(func(state *tls.ConnectionState) bool { return len(state.VerifiedChains) > 0 })
}

// VerifiedTLSIdentity is [TLSIdentity] for go-spiffe, xDS and other credentials
// that leave no sign of having verified a certificate. It uses one that verify
// accepts. Verify is given the client's chain, leaf first, once per connection.
func VerifiedTLSIdentity(verify func(chain []*x509.Certificate) error) Func {
	if verify == nil {
		return newInvalidFunc(errors.New("keyfunc: VerifiedTLSIdentity was given a nil function"))
	}
	return certified(func(state *tls.ConnectionState) bool { return verify(state.PeerCertificates) == nil })
}

func certified(isVerified func(*tls.ConnectionState) bool) Func {
	// Verifying is slow and formatting allocates, so each connection's identity is
	// remembered for as long as its list of certificates lives.
	var identities sync.Map
	return fromText(text{kind: "tls", name: "tls", options: key.Shown, find: func(ctx context.Context, _ any) string {
		p, ok := peer.FromContext(ctx)
		if !ok {
			return ""
		}
		chain := tlsInfo(p.AuthInfo).State.PeerCertificates
		if len(chain) == 0 {
			return ""
		}
		connection := weak.Make(&chain[0])
		known, ok := identities.Load(connection)
		if !ok {
			if known = ""; isVerified(new(tlsInfo(p.AuthInfo).State)) {
				known = identityOf(chain[0])
			}
			identities.Store(connection, known)
			runtime.AddCleanup(&chain[0], identities.Delete, any(connection))
		}
		identity, _ := known.(string)
		return identity
	}})
}

// tlsInfo looks inside credentials that wrap gRPC's, as go-spiffe's do.
func tlsInfo(auth credentials.AuthInfo) credentials.TLSInfo {
	for {
		if info, ok := auth.(credentials.TLSInfo); ok {
			return info
		}
		wrapper := reflect.Indirect(reflect.ValueOf(auth))
		if wrapper.Kind() != reflect.Struct || wrapper.NumField() == 0 || !wrapper.Field(0).CanInterface() {
			return credentials.TLSInfo{}
		}
		auth, _ = wrapper.Field(0).Interface().(credentials.AuthInfo)
	}
}

func identityOf(leaf *x509.Certificate) string {
	switch {
	case len(leaf.URIs) > 0:
		return leaf.URIs[0].String()
	case len(leaf.DNSNames) > 0:
		return leaf.DNSNames[0]
	case len(leaf.EmailAddresses) > 0:
		return leaf.EmailAddresses[0]
	}
	return leaf.Subject.String()
}
