// Command grpclimit checks and explains rate limit policy, with the resolver
// that a server uses.
//
//	buf build -o api.binpb
//	grpclimit check --policy policy.yaml api.binpb
//	grpclimit explain --policy policy.yaml api.binpb
package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	healthv1 "google.golang.org/grpc/health/grpc_health_v1"
	reflectionv1 "google.golang.org/grpc/reflection/grpc_reflection_v1"
	reflectionv1alpha "google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protodesc"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/grpclimit/grpclimit/internal/meter"
	"github.com/grpclimit/grpclimit/internal/notation"
	"github.com/grpclimit/grpclimit/internal/resolver"
	"github.com/grpclimit/grpclimit/policy"
)

const usage = `Usage: grpclimit check|explain [flags] DESCRIPTOR_SET

  check    exit 1 if the annotations or the policy have an error
  explain  print the limits that cover each method

Make DESCRIPTOR_SET with "buf build -o FILE" or "protoc --include_imports -o FILE".
The flags stand for the fields of the server's ServerConfig.

`

func main() { os.Exit(run(os.Args[1:], os.Stdout, os.Stderr)) }

type options struct {
	resolver.Sources
	policyPath string
	json       bool
}

func run(args []string, stdout, stderr io.Writer) (exitCode int) {
	var o options
	flags := o.flags(stderr)
	words, err := parseInterleaved(flags, args)
	switch {
	case errors.Is(err, flag.ErrHelp):
		return 0
	case err != nil:
		return 2
	case len(words) != 2 || words[0] != "check" && words[0] != "explain":
		flags.Usage()
		return 2
	}
	table, err := o.resolve(words[1])
	if err == nil && table.EndedOverrides > 0 {
		fmt.Fprintf(stderr, "overrides that have ended, and can be deleted: %d\n", table.EndedOverrides)
	}
	switch {
	case err != nil:
	case words[0] == "check":
		_, err = fmt.Fprintf(stdout, "ok: %d limits\n", len(table.Limits))
	case o.json:
		err = writeJSON(stdout, explain(table))
	default:
		err = writeText(stdout, explain(table))
	}
	if err != nil {
		fmt.Fprintln(stderr, err)
		return 1
	}
	return 0
}

func (o *options) flags(stderr io.Writer) *flag.FlagSet {
	flags := flag.NewFlagSet("grpclimit", flag.ContinueOnError)
	flags.SetOutput(stderr)
	flags.Usage = func() {
		fmt.Fprint(stderr, usage)
		flags.PrintDefaults()
	}
	flags.StringVar(&o.policyPath, "policy", "", "a policy `file`, in YAML or JSON")
	flags.Func("per-client", "the PerClient shorthand, as `RATE[,BURST]`", quotaFlag(&o.PerClient))
	flags.Func("global", "the Global shorthand, as `RATE[,BURST]`", quotaFlag(&o.Global))
	flags.Func("keys", "the `names` in Keys, with commas", listFlag(&o.Keys))
	flags.Func("services", "read the annotations of these `names` only, with commas", listFlag(&o.Services))
	flags.BoolVar(&o.ShedOverload, "shed-overload", false, "the ShedOverload shorthand")
	flags.BoolVar(&o.IgnoreAnnotations, "ignore-annotations", false, "read no annotations")
	flags.BoolVar(&o.AllowUnknownNames, "allow-unknown-names", false, "allow services and methods that have no descriptor")
	flags.BoolVar(&o.json, "json", false, "explain as JSON")
	return flags
}

// parseInterleaved allows flags before, between and after the other words.
func parseInterleaved(flags *flag.FlagSet, args []string) (words []string, err error) {
	for {
		if err := flags.Parse(args); err != nil || flags.NArg() == 0 {
			return words, err
		}
		words, args = append(words, flags.Arg(0)), flags.Args()[1:]
	}
}

func quotaFlag(quota *meter.Quota) func(string) error {
	return func(text string) error {
		rate, burst, hasBurst := strings.Cut(text, ",")
		written, err := notation.ParseRate(rate)
		if quota.Rate = written.PerSecond(); err == nil && hasBurst {
			quota.Burst, err = strconv.Atoi(strings.TrimSpace(burst))
		}
		return err
	}
}

func listFlag(list *[]string) func(string) error {
	return func(text string) error {
		*list = append(*list, strings.Fields(strings.ReplaceAll(text, ",", " "))...)
		return nil
	}
}

func (o *options) resolve(descriptorPath string) (_ *resolver.Table, err error) {
	if o.Files, err = loadDescriptors(descriptorPath); err != nil {
		return nil, err
	}
	if o.policyPath != "" {
		if o.Policy, err = policy.Load(o.policyPath); err != nil {
			return nil, err
		}
	}
	// Servers link these from grpc-go, so a policy may name them. A descriptor set
	// that has its own copy keeps it.
	text := o.Policy.String()
	for _, file := range []protoreflect.FileDescriptor{
		healthv1.File_grpc_health_v1_health_proto,
		reflectionv1.File_grpc_reflection_v1_reflection_proto,
		reflectionv1alpha.File_grpc_reflection_v1alpha_reflection_proto,
	} {
		if strings.Contains(text, string(file.Services().Get(0).FullName())) {
			_ = o.Files.RegisterFile(file)
		}
	}
	table, err := resolver.Resolve(o.Sources)
	if err != nil {
		return nil, fmt.Errorf("%s:\n%w\nWhat the server sets in Go must be given here as flags: see grpclimit -h", cmp.Or(o.policyPath, descriptorPath), err)
	}
	return table, nil
}

func loadDescriptors(path string) (*protoregistry.Files, error) {
	data, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	var set descriptorpb.FileDescriptorSet
	if err := proto.Unmarshal(data, &set); err != nil || len(set.GetFile()) == 0 {
		return nil, fmt.Errorf(`%s is not a descriptor set: make one with "buf build -o FILE.binpb" or "protoc --include_imports -o FILE"`, path)
	}
	files, err := protodesc.NewFiles(&set)
	if err != nil {
		return nil, fmt.Errorf("%s: %w (protoc needs --include_imports)", path, err)
	}
	return files, nil
}
