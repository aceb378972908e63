package httplimit

import (
	"bufio"
	"io"
	"maps"
	"net"
	"net/http"
	"strings"

	"github.com/grpclimit/grpclimit/interceptor"
)

// maxPacedBytes keeps one large Read or Write from passing at once and leaving debt, or exceeding a window.
const maxPacedBytes = 16 << 10

// pacedBody fails once a read has been refused, which takes a max_wait.
type pacedBody struct {
	io.ReadCloser
	grant *interceptor.Grant
}

func (b *pacedBody) Read(p []byte) (int, error) {
	if err := b.grant.Err(); err != nil {
		return 0, err
	}
	n, err := b.ReadCloser.Read(p[:min(len(p), maxPacedBytes)])
	if n > 0 && b.grant.ReceivedBytes(n) != nil {
		return 0, b.grant.Err()
	}
	return n, err
}

// lateHeaders decides the response at the last moment. The RateLimit headers then
// count what the handler has charged, and a refused body is a 429 whatever it says.
type lateHeaders struct {
	http.ResponseWriter
	request *http.Request
	grant   *interceptor.Grant
	// isCounted is set once the response has been charged as a message, or if no limit counts that.
	isCounted, begun bool
	// refusal has the headers that were sent with a refusal, and is nil if there was none.
	refusal http.Header
	// paced is set if the body is counted.
	paced bool
}

// countResponse counts the response as a message, once.
func (w *lateHeaders) countResponse() error {
	if w.isCounted {
		return w.grant.Err()
	}
	w.isCounted = true
	return w.grant.Sending(nil)
}

// begin reports whether the response is the handler's.
func (w *lateHeaders) begin() bool {
	if !w.begun {
		w.begun = true
		if err := w.countResponse(); err != nil {
			maps.DeleteFunc(w.Header(), isBodyHeaderOrTrailer)
			Refuse(w.ResponseWriter, w.request, err)
			w.refusal = w.Header().Clone()
		} else if !isRefusal(w.Header()) {
			reportRemaining(w.Header(), w.grant)
		}
	}
	return w.refusal == nil
}

// isBodyHeaderOrTrailer reports whether a header describes the handler's body or is a trailer, and so must not go with a refusal.
func isBodyHeaderOrTrailer(name string, _ []string) bool {
	return name == "Content-Length" || name == "Content-Encoding" || name == "Trailer" || strings.HasPrefix(name, http.TrailerPrefix)
}

// finish follows the handler, also if that has panicked.
func (w *lateHeaders) finish() {
	switch {
	case !w.begun: // outer middleware may yet respond
		reportRemaining(w.Header(), w.grant)
	case w.refusal != nil: // an RPC handler may have set trailers since, which would replace the refusal's status
		clear(w.Header())
		maps.Copy(w.Header(), w.refusal)
	}
}

// isRefusal reports whether the handler has called Refuse. Refuse leaves a nil RateLimit entry,
// or one item that has no tokens left and the same delay as Retry-After.
func isRefusal(header http.Header) bool {
	items, isSet := header[stateHeader]
	if items == nil {
		return isSet
	}
	return len(items) == 1 && strings.HasSuffix(items[0], ";r=0;t="+header.Get("Retry-After"))
}

func (w *lateHeaders) WriteHeader(status int) {
	isInformational := status < http.StatusOK && status != http.StatusSwitchingProtocols
	if isInformational && w.refusal == nil || w.begin() {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w *lateHeaders) Write(p []byte) (written int, _ error) {
	for {
		part, err := p[written:], w.grant.Err()
		if w.paced {
			part = part[:min(len(part), maxPacedBytes)]
			if err = w.countResponse(); err == nil {
				err = w.grant.SendingBytes(len(part))
			}
		}
		if !w.begin() || err != nil {
			return written, w.grant.Err()
		}
		n, err := w.ResponseWriter.Write(part)
		if written += n; err != nil || written == len(p) {
			return written, err
		}
	}
}

func (w *lateHeaders) Flush() {
	if w.begin() { // gRPC reads a status from the headers only if they end the stream
		_ = http.NewResponseController(w.ResponseWriter).Flush() // http.Flusher has no error either
	}
}

func (w *lateHeaders) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	conn, buffers, err := http.NewResponseController(w.ResponseWriter).Hijack()
	if err == nil {
		w.begun = true
		_ = w.countResponse() // the connection is the handler's now, so nothing can be refused
	}
	return conn, buffers, err
}

func (w *lateHeaders) Unwrap() http.ResponseWriter { return w.ResponseWriter }

// headersOnly drops the body of a response.
type headersOnly struct{ http.ResponseWriter }

func (w headersOnly) WriteHeader(status int) {
	w.Header().Del("Content-Length")
	w.ResponseWriter.WriteHeader(status)
}

func (w headersOnly) Write(p []byte) (int, error) {
	w.Header().Del("Content-Length")
	_, err := w.ResponseWriter.Write(nil)
	return len(p), err
}
