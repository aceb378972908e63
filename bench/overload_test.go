package bench

import (
	"bytes"
	"context"
	"flag"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	. "github.com/grpclimit/grpclimit/internal/grpctest"
	"github.com/grpclimit/grpclimit/internal/loadtest"
	testv1 "github.com/grpclimit/grpclimit/internal/testproto/test/v1"
)

// These are tests because a fake clock needs one.
var goodputChart = flag.String("goodput", "", "measure load shedding, and draw it in this SVG `file`")

func onlyOnRequest(t *testing.T) {
	if *goodputChart == "" {
		t.Skip("needs -goodput")
	}
}

func simulate(t *testing.T, shedder int, load loadtest.Load, seed uint64) (goodput float64) {
	synctest.Test(t, func(t *testing.T) { goodput = load.Run(seed, shedders[shedder].build(t, load)).Goodput })
	return min(goodput, 1)
}

// TestGoodputByLoad prints the mean and the worst of five draws of each load.
func TestGoodputByLoad(t *testing.T) {
	onlyOnRequest(t)
	const seeds, firstSeed = 5, 700
	for kind, example := range loadtest.Loads(0) {
		fmt.Printf("%-22s", example.Name)
		for i, shedder := range shedders {
			mean, worst := 0.0, 1.0
			for seed := uint64(firstSeed); seed < firstSeed+seeds; seed++ {
				goodput := simulate(t, i, loadtest.Loads(seed)[kind], seed)
				mean, worst = mean+goodput/seeds, min(worst, goodput)
			}
			fmt.Printf("  %s %.1f/%.1f", shedder.name, 100*mean, 100*worst)
		}
		fmt.Println()
	}
}

func TestGoodputChart(t *testing.T) {
	onlyOnRequest(t)
	const seeds, firstSeed = 3, 800
	multiples := []float64{0.5, 1, 1.5, 2, 3, 5, 10}
	svg := bytes.NewBufferString(`<svg xmlns="http://www.w3.org/2000/svg" width="820" height="320" font-family="sans-serif" font-size="11">
<rect width="100%" height="100%" fill="white"/>
<text x="12" y="22" font-size="14" font-weight="bold">Calls finished in time, as a share of what could be, against load in capacities</text>
`)
	for percent := 0; percent <= 100; percent += 25 {
		fmt.Fprintf(svg, "<text x=\"12\" y=\"%d\">%d%%</text><path d=\"M50 %dh540\" stroke=\"#ddd\"/>\n", 294-percent*12/5, percent, 290-percent*12/5)
	}
	for x, times := range multiples {
		fmt.Fprintf(svg, "<text x=\"%d\" y=\"308\">%g×</text>\n", 44+90*x, times)
	}
	for i, shedder := range shedders {
		points := ""
		for x, times := range multiples {
			var mean float64
			for seed := uint64(firstSeed); seed < firstSeed+seeds; seed++ {
				mean += simulate(t, i, loadtest.Step(seed, times), seed) / seeds
			}
			points += fmt.Sprintf("%d,%.0f ", 50+90*x, 290-240*mean)
		}
		color, dashes := []string{"#2b6cb0", "#000", "#c05621", "#c05621", "#2f855a", "#2f855a", "#805ad5", "#805ad5"}[i], "none"
		if i > 1 && i%2 == 1 {
			dashes = "5"
		}
		fmt.Fprintf(svg, "<g fill=\"none\" stroke=%q stroke-width=\"2\" stroke-dasharray=%q><polyline points=%q/><path d=\"M610 %dh25\"/></g><text x=\"642\" y=\"%d\">%s</text>\n",
			color, dashes, points, 56+20*i, 60+20*i, shedder.name)
	}
	RequireNoError(t, os.WriteFile(*goodputChart, append(svg.Bytes(), "</svg>\n"...), 0o600))
}

const (
	shedderVariable = "BENCH_SHEDDER"
	processorWork   = 2 * time.Millisecond
)

// TestBusyServerProcess is a server whose every call keeps the processor busy.
func TestBusyServerProcess(t *testing.T) {
	shedder, err := strconv.Atoi(os.Getenv(shedderVariable))
	if err != nil {
		t.Skip("only TestGoodputOnOneCore runs this, as a child process")
	}
	shed := shedders[shedder].build(t, loadtest.Load{Workers: 1, Work: processorWork})
	fmt.Println(Listen(t, NewServer(&Echo{}, grpc.UnaryInterceptor(func(ctx context.Context, req any, _ *grpc.UnaryServerInfo, _ grpc.UnaryHandler) (any, error) {
		if !shed(ctx, loadtest.Call{}, func() error {
			for start := time.Now(); time.Since(start) < processorWork; { //nolint:revive // The spinning is the work.
			}
			return ctx.Err()
		}) {
			return nil, status.Error(codes.ResourceExhausted, "shed")
		}
		return req, nil
	}))))
	_, _ = io.Copy(io.Discard, os.Stdin)
}

// TestGoodputOnOneCore sends half of capacity for a second, and then a multiple of it for five.
func TestGoodputOnOneCore(t *testing.T) {
	onlyOnRequest(t)
	const calm, length, deadline = time.Second, 5 * time.Second, 500 * time.Millisecond
	for _, times := range []float64{3, 10} {
		for i, shedder := range shedders {
			t.Run(fmt.Sprint(shedder.name, "/", times), func(t *testing.T) {
				client, _, _ := startServer(t, "TestBusyServerProcess", "GOMAXPROCS=1", fmt.Sprint(shedderVariable, "=", i))
				var calls sync.WaitGroup
				var mu sync.Mutex
				var latencies []time.Duration
				var inTime int
				random, start := rand.New(rand.NewPCG(1, 1)), time.Now()
				for at, load := time.Duration(0), 0.5; at < calm+length; at += time.Duration(random.ExpFloat64() * float64(processorWork) / load) {
					if time.Sleep(at - time.Since(start)); at >= calm {
						load = times
					}
					sentAt := at
					calls.Go(func() {
						ctx, cancel := context.WithTimeout(t.Context(), deadline)
						defer cancel()
						if _, err := client.Unary(ctx, &testv1.Message{}); err == nil && sentAt >= calm && time.Since(start) < calm+length {
							mu.Lock()
							defer mu.Unlock()
							if inTime++; sentAt > calm+length/2 {
								latencies = append(latencies, time.Since(start)-sentAt)
							}
						}
					})
				}
				calls.Wait()
				p99 := "none"
				if slices.Sort(latencies); len(latencies) > 0 {
					p99 = latencies[len(latencies)*99/100].Round(time.Millisecond).String()
				}
				fmt.Printf("one core at %g×  %s %.1f, settled p99 %v\n", times, shedder.name, 100*float64(inTime)/float64(length/processorWork), p99)
			})
		}
	}
}
