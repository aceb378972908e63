package redisstore

import (
	"context"
	crand "crypto/rand"
	"errors"
	"time"

	"github.com/redis/go-redis/v9"
)

// reach is which keys one script may touch.
type reach uint32

const (
	// oneKey is right everywhere, and so stands until more is known.
	oneKey reach = iota
	oneSlot
	// oneNode is for a Cluster, whose nodes let a script touch all their own slots.
	oneNode
	allKeys
)

const (
	surveyInterval = time.Minute
	// surveyKeys would all be on one of two backends once in two billion surveys.
	surveyKeys = 32
)

func (s *backend) reach() reach { return reach(s.surveyed.Load()) }

var (
	leaveMark  = redis.NewScript(`redis.call('ZADD', KEYS[1], 0, '') return redis.call('PEXPIRE', KEYS[1], 10000)`)
	countMarks = redis.NewScript(`return redis.call('DEL', unpack(KEYS))`)
)

// survey finds out what is behind a client's one address. An endpoint that
// enforces slots says so, but a proxy sends a script to where its first key is,
// and says nothing. So it writes keys one by one, and sees if one script finds all.
func (s *backend) survey(ctx context.Context) error {
	for _, try := range []struct {
		reach reach
		tag   string
	}{{allKeys, ""}, {oneSlot, "{00}:"}} {
		keys, pipeline := make([]string, surveyKeys), s.client.Pipeline()
		for i := range keys {
			keys[i] = s.prefix + try.tag + "survey:" + crand.Text()
			leaveMark.Eval(ctx, pipeline, keys[i:i+1])
		}
		if _, err := pipeline.Exec(ctx); err != nil {
			return err
		}
		found, err := countMarks.Eval(ctx, s.client, keys).Int()
		if found == len(keys) {
			s.surveyed.Store(uint32(try.reach))
			return nil
		}
		if _, refused := errors.AsType[redis.Error](err); err != nil && !refused {
			return err
		}
	}
	s.surveyed.Store(uint32(oneKey))
	return nil
}

// narrow follows a script that reached too far.
func (n *node) narrow(err error) {
	switch s := n.store; {
	case redis.HasErrorPrefix(err, "ELSEWHERE"):
		n.narrowUntil.Store(int64(s.now() + 10*time.Second))
	case redis.HasErrorPrefix(err, "CROSSSLOT"):
		s.surveyed.CompareAndSwap(uint32(allKeys), uint32(oneSlot))
	}
}
