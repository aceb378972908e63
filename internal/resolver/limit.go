package resolver

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/grpclimit/grpclimit/internal/key"
	"github.com/grpclimit/grpclimit/internal/message"
	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/notation"
	"github.com/grpclimit/grpclimit/internal/spelling"
	grpclimitv1 "github.com/grpclimit/grpclimit/proto/grpclimit/v1"
)

var (
	// Names go into status messages, HTTP headers and metric labels.
	validLimitName    = regexp.MustCompile(`^[\w./:-][\w./: -]{0,255}$`)
	validMetadataName = regexp.MustCompile(`^[\w.-]{1,64}$`)
	validFieldPath    = regexp.MustCompile(`^\w+(\.\w+)*$`)
	validLabel        = regexp.MustCompile(`(?s)^\s*[\w.-]+\s*:.`)
)

const minFairBurst = 4

// compileLimit fills in l from its message. Name, Scope and Origin are set.
func (r *resolver) compileLimit(l *Limit, msg *grpclimitv1.Limit) (err error) {
	l.Kind, l.Unit, l.PerMethod, l.OnError = kindOf(msg), msg.GetUnit(), msg.GetPerMethod(), msg.GetOnStoreError()
	l.IgnoreCase, l.trial, l.Shadow = msg.GetIgnoreCase(), msg.GetShadow(), msg.GetShadow() || r.Policy.GetShadow()
	if msg.GetRate() == "" && !l.Kind.CountsPermits() {
		return errors.New(`it needs a rate, such as "100/s", or max_in_flight, or adaptive (a limit that replaces another keeps nothing of it)`)
	}
	keyField := msg.GetKey()
	if l.Fair = msg.GetFair(); l.Kind == Adaptive {
		keyField = cmp.Or(keyField, KeyGlobal)
	}
	if l.Key, err = r.compileKey(keyField); err != nil {
		return err
	}
	if err := cmp.Or(rejectUnknownFields(msg), checkCombination(l, msg)); err != nil {
		return err
	}
	if l.side = r.Side; l.Kind == Calendar {
		// No valid zone has a colon, so redaction changes only the text of an error.
		if l.zone, err = meter.LoadZone(key.RedactEmbedded(strings.TrimSpace(msg.GetTimeZone()))); err != nil {
			return err
		}
	}
	own := new(Quota)
	if err := l.Compile(own, &grpclimitv1.Quota{Rate: msg.GetRate(), Burst: msg.Burst, MaxInFlight: msg.MaxInFlight}, FromLimit); err != nil {
		return err
	}
	l.Quota = own
	if burst := l.Quota.Bucket.Burst; l.Fair && burst > 0 && burst < minFairBurst {
		return fmt.Errorf("fair keeps part of the burst for light clients, and %d is too small: make it at least %d", burst, minFairBurst)
	}
	if l.Tiers, err = l.compileVariants("tier", FromTier, msg.GetTiers(), key.RedactEmbedded); err != nil {
		return err
	}
	if l.Overrides, err = l.compileVariants("override", FromOverride, msg.GetOverrides(), l.redactLabel); err != nil {
		return err
	}
	for label := range l.Overrides {
		if err := l.checkLabel(label); err != nil {
			return fmt.Errorf("override %w", err)
		}
	}
	if l.MaxWait, err = optionalDuration("max_wait", msg.GetMaxWait()); err != nil {
		return err
	}
	lease, err := optionalDuration("lease", msg.GetLease())
	if lease != nil {
		l.Lease = *lease
	}
	l.StateName = r.Side.statePrefix + strings.Join([]string{l.Scope, l.Name, l.Key, l.Unit.String()}, "\x00") + stateSuffixes[l.Kind]
	l.Waiting = r.Side.waitingOf(l)
	return cmp.Or(err, r.Side.unsupported(l))
}

func kindOf(msg *grpclimitv1.Limit) Kind {
	switch countsPermits := msg != nil && msg.MaxInFlight != nil; {
	case msg.GetAdaptive():
		return Adaptive
	case countsPermits && msg.GetAcrossReplicas():
		return AcrossReplicas
	case countsPermits:
		return InFlight
	case msg.GetWindow() == grpclimitv1.Limit_CALENDAR:
		return Calendar
	case msg.GetWindow() == grpclimitv1.Limit_SLIDING:
		return Sliding
	}
	return TokenBucket
}

// stateSuffixes keep each kind's state apart. Redis key names are derived from them,
// so they must never change. "seats" is the suffix of the keys that hold permits.
var stateSuffixes = map[Kind]string{Calendar: "\x00calendar", Sliding: "\x00sliding", AcrossReplicas: "\x00seats"}

// inferKeySource returns what the policy and the descriptors imply about l's labels.
func (l *Limit) inferKeySource() *key.Source {
	source := key.InferSource(l.Key, l.IgnoreCase)
	if strings.HasPrefix(l.Key, "field:") {
		source.Spellings = message.Spellings(l.Fields)
	}
	return source
}

// redactLabel returns the label of one of l's overrides as errors and summaries show it.
func (l *Limit) redactLabel(label string) string { return key.Redact(label, l.inferKeySource()) }

func (l *Limit) checkLabel(label string) error {
	if !validLabel.MatchString(label) {
		return fmt.Errorf(`%.80q is not a label, such as "tenant:acme" or "ip:192.0.2.7"`, l.redactLabel(label))
	}
	return nil
}

// checkCombination finds fields that are wrong together, or would have no effect.
func checkCombination(l *Limit, msg *grpclimitv1.Limit) error {
	variants := len(msg.GetTiers())+len(msg.GetOverrides()) > 0
	switch {
	case !validLimitName.MatchString(l.Name):
		return errors.New("a name may have up to 256 ASCII letters, digits, spaces and the signs -_./: only")
	case grpclimitv1.Limit_Unit_name[int32(l.Unit)] == "":
		return fmt.Errorf("unit %d is unknown", l.Unit)
	case grpclimitv1.Limit_OnStoreError_name[int32(msg.GetOnStoreError())] == "":
		return fmt.Errorf("on_store_error %d is unknown", msg.GetOnStoreError())
	case grpclimitv1.Limit_Window_name[int32(msg.GetWindow())] == "":
		return fmt.Errorf("window %d is unknown", msg.GetWindow())
	case l.Kind.Window() != msg.GetWindow():
		return errors.New("a window counts a rate, not calls in flight: remove it, or make them two limits")
	case l.Kind != Calendar && msg.GetTimeZone() != "":
		return errors.New("time_zone is for the boundaries of a calendar: add window: CALENDAR, or remove it")
	case l.Kind.isWindow() && (l.Fair || msg.GetLease() != ""):
		return errors.New("fair and lease need a token bucket: remove them, or remove window")
	case l.Kind == Adaptive && msg.GetAcrossReplicas():
		return errors.New("an adaptive limit protects this process: remove across_replicas")
	case l.Kind != AcrossReplicas && msg.GetAcrossReplicas():
		return errors.New("across_replicas is for max_in_flight, and a store shares every rate already: remove it")
	case l.Kind == Adaptive && (msg.GetRate() != "" || msg.Burst != nil):
		return errors.New("an adaptive limit finds its own number, so it has no rate or burst: make them two limits")
	case l.Kind == Adaptive && (l.Key != KeyGlobal || l.PerMethod):
		return errors.New("an adaptive limit is one concurrency limit for everything in its scope: remove key and per_method")
	case l.Kind == Adaptive && msg.MaxInFlight != nil && msg.GetMaxInFlight() == 0:
		return errors.New("max_in_flight is an adaptive limit's ceiling, so 0 would refuse every call: raise it or remove it")
	case l.Fair && (l.Kind != TokenBucket || l.Unit != grpclimitv1.Limit_CALLS):
		return errors.New("fair shares out a rate of calls, and a queue for permits is fair already: remove fair")
	case l.Fair && l.Key != KeyGlobal:
		return errors.New(`fair shares out one rate between all clients: add key: "global"`)
	case l.Fair && msg.GetMaxWait()+msg.GetLease() != "":
		return errors.New("fair chooses whom to refuse at once, which max_wait and lease would undo: remove them")
	case l.Kind.CountsPermits() && msg.GetRate() != "":
		return errors.New("it has both rate and max_in_flight: make them two limits")
	case l.Kind.CountsPermits() && (l.Unit != grpclimitv1.Limit_CALLS || msg.GetLease() != ""):
		return errors.New("unit and lease apply to a rate, not to max_in_flight: remove them")
	case l.Kind.CountsPermits() && l.Kind != AcrossReplicas && l.OnError != grpclimitv1.Limit_LOCAL:
		return errors.New("on_store_error has no effect on a concurrency limit that counts in this process: remove it, or add across_replicas")
	case l.Key == KeyGlobal && variants:
		return errors.New("a global limit is one budget, so it cannot have tiers or overrides: remove them or change the key")
	case l.Key == KeyGlobal && l.IgnoreCase:
		return errors.New("a global limit has no key, so ignore_case has no effect: remove it")
	case l.Key != KeyGlobal && msg.GetLease() != "":
		return errors.New(`lease needs key "global"`)
	}
	return nil
}

func (r *resolver) compileKey(keyField string) (string, error) {
	keyField = cmp.Or(strings.TrimSpace(keyField), KeyClient)
	if slices.Contains(r.Keys, keyField) {
		return keyField, nil
	}
	kind, name, _ := strings.Cut(keyField, ":")
	kind, name = strings.ToLower(strings.TrimSpace(kind)), strings.TrimSpace(name)
	switch {
	case kind == "metadata" && strings.EqualFold(name, ":authority"):
		return "metadata:host", nil
	case kind == "metadata" && validMetadataName.MatchString(name):
		return kind + ":" + strings.ToLower(name), nil
	case kind == "field" && validFieldPath.MatchString(name) && len(name) <= 64:
		return kind + ":" + name, nil
	case name != "":
	case kind == KeyClient:
		return r.Side.clientKey, nil
	case kind == KeyGlobal, kind == KeyIP, kind == KeyNetwork:
		return kind, nil
	}
	valid := append([]string{KeyClient, KeyGlobal, KeyIP, KeyNetwork, "metadata:NAME", "field:PATH"}, r.Keys...)
	redacted := key.RedactEmbedded(keyField)
	if name != "" && (spelling.IsNear(kind, "metadata") || spelling.IsNear(kind, "field") || kind == "header") {
		redacted = kind + ":" + key.RedactEmbedded(name)
	}
	return "", fmt.Errorf("key %.80q is not built in and not in the limiter's Keys%s", redacted, spelling.Suggest(keyField, slices.Values(valid)))
}

func optionalDuration(field, text string) (*time.Duration, error) {
	if text == "" {
		return nil, nil
	}
	d, err := notation.ParsePeriod(strings.TrimSpace(text))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", field, err)
	}
	return &d, nil
}

// rejectUnknownFields keeps a setting from a newer schema from being ignored.
func rejectUnknownFields(msg proto.Message) error {
	if len(msg.ProtoReflect().GetUnknown()) > 0 {
		return errors.New("it has a field that this version of grpclimit does not know: upgrade it")
	}
	return nil
}
