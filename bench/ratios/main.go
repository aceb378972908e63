// Command ratios reads benchmark output, and prints for each case how many times
// faster grpclimit is than whichever peer is fastest in that case, by medians.
package main

import (
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"regexp"
	"slices"
	"strings"
	"text/tabwriter"

	"golang.org/x/perf/benchfmt"
)

const ours = "grpclimit"

// row is one case in one unit, with each implementation's samples.
type row struct {
	group, name, unit string
	samples           map[string][]float64
}

func (r *row) median(impl string) float64 {
	sorted := slices.Sorted(slices.Values(r.samples[impl]))
	return (sorted[len(sorted)/2] + sorted[(len(sorted)-1)/2]) / 2
}

func (r *row) bestPeer() (best string) {
	for impl := range r.samples {
		if impl != ours && (best == "" || r.median(impl) < r.median(best)) {
			best = impl
		}
	}
	return best
}

var (
	// The testing package numbers repeated names, and adds the thread count.
	repeat   = regexp.MustCompile(`#\d+`)
	caseName = regexp.MustCompile(`^(\w+)/?(.*?)/?impl=(\w+)(?:-(\d+))?$`)
)

func read(paths []string) (rows []*row, err error) {
	files := &benchfmt.Files{Paths: paths}
	for files.Scan() {
		result, ok := files.Result().(*benchfmt.Result)
		if !ok {
			continue
		}
		match := caseName.FindStringSubmatch(repeat.ReplaceAllString(result.Name.String(), ""))
		if match == nil {
			return nil, errors.New("no impl in the name " + result.Name.String())
		}
		name := strings.TrimSpace(strings.ReplaceAll(match[2], "/", " ") + " threads=" + max(match[4], "1"))
		for _, v := range result.Values {
			if v.OrigUnit != "" {
				v.Value, v.Unit = v.OrigValue, v.OrigUnit
			}
			if v.Unit == "B/op" || v.Unit == "allocs/op" {
				continue
			}
			i := slices.IndexFunc(rows, func(r *row) bool { return r.group == match[1] && r.name == name && r.unit == v.Unit })
			if i < 0 {
				i, rows = len(rows), append(rows, &row{match[1], name, v.Unit, map[string][]float64{}})
			}
			rows[i].samples[match[3]] = append(rows[i].samples[match[3]], v.Value)
		}
	}
	return rows, files.Err()
}

func main() {
	chart := flag.String("chart", "", "also draw the Unary cases in this SVG `file`")
	flag.Parse()
	rows, err := read(flag.Args())
	if err == nil && *chart != "" {
		err = os.WriteFile(*chart, draw(rows), 0o600)
	}
	if err != nil {
		log.Fatal(err)
	}
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	var logRatios, cases float64
	for i, r := range rows {
		fmt.Fprintf(table, "%s\t%s\t%.1f %s", r.group, r.name, r.median(ours), r.unit)
		if peer := r.bestPeer(); peer != "" {
			ratio := r.median(peer) / r.median(ours)
			fmt.Fprintf(table, "\t%s\t%.1f\t%.2f×", peer, r.median(peer), ratio)
			if r.unit == "ns/op" {
				logRatios, cases = logRatios+math.Log(ratio), cases+1
			}
		}
		fmt.Fprintln(table)
		if i+1 == len(rows) || rows[i+1].group != r.group {
			if cases > 1 {
				fmt.Fprintf(table, "%s\tgeometric mean of ns/op\t\t\t\t%.2f×\n", r.group, math.Exp(logRatios/cases))
			}
			fmt.Fprintln(table)
			logRatios, cases = 0, 0
		}
	}
	if err := table.Flush(); err != nil {
		log.Fatal(err)
	}
}
