package redisstore

import (
	"context"
	"embed"
	"encoding/binary"
	"fmt"
	"io/fs"
	"math"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
	"golang.org/x/time/rate"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/store"
)

// for the script

//go:embed lua
var luaFiles embed.FS

// takeSource has no comments or indents, as a distant node is sent it every time.
var takeSource = func() string {
	var source []byte
	names, _ := fs.Glob(luaFiles, "lua/*.lua")
	for _, name := range names {
		part, _ := luaFiles.ReadFile(name) // it is embedded
		source = append(source, part...)
	}
	return regexp.MustCompile(`(?m)^ +| *--.*`).ReplaceAllString(string(source), "")
}()

var takeDigest = redis.NewScript(takeSource).Hash()

// maxOperationsPerScript keeps a script to about a millisecond, and within Lua's stack.
const maxOperationsPerScript = 512

// script is one run of the script.
type script struct {
	requests       []*request
	operationCount int
	// spans is set if its keys are in several slots, and so only the first is declared.
	spans bool
	cmd   *redis.StringCmd
}

// sentOnce keeps go-redis from resending a script whose reply was lost.
type sentOnce struct{ *redis.StringCmd }

func (sentOnce) NoRetry() bool { return true }

// run decides the requests in one round trip, and sets each one's results or error.
func (e *encoder) run(ctx context.Context, requests []*request) {
	n := e.node
	scripts := n.scriptsOf(requests)
	whole := n.isDistant() // there would be no time to hear that it is not loaded
	for unrun, tries := scripts, 0; len(unrun) > 0 && tries < 3; tries, whole = tries+1, true {
		for _, sc := range unrun {
			arguments := e.arguments(sc)
			if whole {
				arguments[0], arguments[1] = "eval", takeSource
			}
			sc.cmd = redis.NewStringCmd(ctx, arguments...)
		}
		n.store.process(ctx, unrun)
		unrun = n.unrun(unrun)
	}
	for _, sc := range scripts {
		if err := sc.readReply(); err != nil {
			n.narrow(err)
		}
	}
}

// unrun returns the scripts that did nothing, and so alone are safe to send again:
// those that were not loaded, or were sent the calendar of another time.
func (n *node) unrun(scripts []*script) (unrun []*script) {
	for _, sc := range scripts {
		switch err := sc.cmd.Err(); {
		case err == nil:
		case redis.HasErrorPrefix(err, "CLOCK"):
			_, text, _ := strings.Cut(err.Error(), "CLOCK ")
			micros, _ := strconv.ParseInt(text, 10, 64)
			n.skew.Store(int64(time.Until(time.UnixMicro(micros))))
			fallthrough
		case redis.HasErrorPrefix(err, "NOSCRIPT"):
			unrun = append(unrun, sc)
		}
	}
	return unrun
}

// process leaves each error in its command.
func (s *backend) process(ctx context.Context, scripts []*script) {
	if len(scripts) == 1 {
		_ = s.client.Process(ctx, sentOnce{scripts[0].cmd})
		return
	}
	pipeline := s.client.Pipeline()
	for _, sc := range scripts {
		_ = pipeline.Process(ctx, sentOnce{sc.cmd})
	}
	_, _ = pipeline.Exec(ctx)
}

// scriptsOf puts together the requests that one script can reach.
func (n *node) scriptsOf(requests []*request) (scripts []*script) {
	// The first node of a Cluster stands for all of them until they are known.
	maySpan := n.name != unknownNode && n.store.now() > time.Duration(n.narrowUntil.Load())
	var group bucketName
	var sc *script
	filling := map[bucketName]*script{}
	for _, r := range requests {
		// A group is named by as much of a name as its keys must share.
		name := r.operations[0].name
		switch {
		case r.reach == allKeys || r.reach == oneNode && maySpan:
			name = bucketName{digest: [16]byte{1}}
		case r.reach != oneKey:
			name = bucketName{tag: name.tag}
		}
		if sc == nil || name != group {
			group, sc = name, filling[name]
		}
		if sc == nil || sc.operationCount >= maxOperationsPerScript {
			sc = &script{}
			scripts, filling[group] = append(scripts, sc), sc
		}
		sc.requests, sc.operationCount = append(sc.requests, r), sc.operationCount+len(r.operations)
		sc.spans = sc.spans || r.reach == oneNode && r.operations[0].name.tag != sc.requests[0].operations[0].name.tag
	}
	return scripts
}

func (sc *script) readReply() error {
	reply, err := sc.cmd.Bytes()
	if exceptional := len(reply) - 8*sc.operationCount - 8; err == nil && (exceptional < 0 || exceptional%32 != 0) {
		err = fmt.Errorf("the script answered %d bucket requests with %d bytes", sc.operationCount, len(reply))
	}
	number := func(i int) float64 { return math.Float64frombits(binary.LittleEndian.Uint64(reply[8*i:])) }
	index, exception := 0, sc.operationCount
	for _, r := range sc.requests {
		if r.err = err; err != nil {
			continue
		}
		for i := range r.operations {
			o := &r.operations[i]
			o.result = store.Result{Balance: number(index), TakenAt: int64(number(len(reply)/8-1)) * 1000}
			if o.order = o.result.TakenAt + int64(index); o.limit.Kind == meter.Permits {
				o.result.PermitID = o.permitID
			}
			if index++; 8*exception+8 < len(reply) && number(exception) == float64(index) {
				o.readException(number(exception+1), number(exception+2))
				o.result.FullIn = time.Duration(number(exception+3)) * time.Microsecond
				exception += 4
			}
		}
	}
	return err
}

func (o *operation) readException(first, second float64) {
	if o.op == store.Peek && second > 0 {
		o.result.LastQuota = &store.StoredQuota{Rate: rate.Limit(first * 1e6), Burst: int(second)}
		return
	}
	o.result.Wait, o.result.Refused, o.leased = time.Duration(first)*time.Microsecond, second < 0, max(second, 0)
}
