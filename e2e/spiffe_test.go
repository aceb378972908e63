package e2e

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	cryptorand "crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/url"
	"testing"
	"time"

	"github.com/spiffe/go-spiffe/v2/bundle/x509bundle"
	"github.com/spiffe/go-spiffe/v2/spiffegrpc/grpccredentials"
	"github.com/spiffe/go-spiffe/v2/spiffeid"
	"github.com/spiffe/go-spiffe/v2/spiffetls/tlsconfig"
	"github.com/spiffe/go-spiffe/v2/svid/x509svid"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/grpclimit/grpclimit/interceptor"
	. "github.com/grpclimit/grpclimit/internal/grpctest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
	"github.com/grpclimit/grpclimit/keyfunc"
)

// issue returns a workload's SVID, or with no issuer a new authority's.
func issue(t *testing.T, issuer *x509svid.SVID, path string) *x509svid.SVID {
	id := spiffeid.RequireFromString("spiffe://shop" + path)
	key, err := ecdsa.GenerateKey(elliptic.P256(), cryptorand.Reader)
	RequireNoError(t, err)
	template := &x509.Certificate{
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(time.Hour), URIs: []*url.URL{id.URL()},
		KeyUsage: x509.KeyUsageDigitalSignature, BasicConstraintsValid: true,
	}
	if issuer == nil {
		template.IsCA, template.KeyUsage = true, x509.KeyUsageCertSign
		issuer = &x509svid.SVID{Certificates: []*x509.Certificate{template}, PrivateKey: key}
	}
	der, err := x509.CreateCertificate(cryptorand.Reader, template, issuer.Certificates[0], key.Public(), issuer.PrivateKey)
	RequireNoError(t, err)
	certificate, err := x509.ParseCertificate(der)
	RequireNoError(t, err)
	return &x509svid.SVID{ID: id, Certificates: []*x509.Certificate{certificate}, PrivateKey: key}
}

func TestKeysFromASPIFFEHandshake(t *testing.T) {
	authority, anyone := issue(t, nil, ""), tlsconfig.AuthorizeAny()
	bundles, own := x509bundle.FromX509Authorities(authority.ID.TrustDomain(), authority.Certificates), issue(t, authority, "/api")
	unverifying := tlsconfig.TLSServerConfig(own)
	unverifying.ClientAuth = tls.RequireAnyClientCert

	identity := keyfunc.VerifiedTLSIdentity(func(chain []*x509.Certificate) error {
		_, _, err := x509svid.Verify(chain, bundles)
		return err
	})

	for name, c := range map[string]struct {
		server   credentials.TransportCredentials
		issuer   *x509svid.SVID
		expected string
	}{
		"go-spiffe's credentials":             {grpccredentials.MTLSServerCredentials(own, bundles, anyone), authority, "[tls:spiffe://shop/web tls:spiffe://shop/jobs]"},
		"its TLS configuration":               {credentials.NewTLS(tlsconfig.MTLSServerConfig(own, bundles, anyone)), authority, "[tls:spiffe://shop/web tls:spiffe://shop/jobs]"},
		"a forgery that the handshake let in": {credentials.NewTLS(unverifying), issue(t, nil, ""), "[ip:127.0.0.1]"},
	} {
		events := &Events{}
		limiter := Build(t, interceptor.ServerConfig{Key: identity, Observers: []interceptor.Observer{events}}, ServerLimits("{rate: 1/h}"))
		addr := Listen(t, NewServer(&Echo{}, append(limiter.ServerOptions(), grpc.Creds(c.server))...))
		for _, workload := range []string{"/web", "/jobs", "/web"} {
			conn := dial(t, "127.0.0.1", addr, grpc.WithTransportCredentials(grpccredentials.MTLSClientCredentials(issue(t, c.issuer, workload), bundles, anyone)))
			if _, err := testv1.NewEchoClient(conn).Unary(t.Context(), &testv1.Message{}); err != nil {
				Refusal(t, err)
			}
		}
		var admitted []keyfunc.Key
		for _, event := range events.With(interceptor.Admitted) {
			admitted = append(admitted, event.Key)
		}
		Equal(t, name, fmt.Sprint(admitted), c.expected)
	}
}
