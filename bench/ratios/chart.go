package main

import (
	"bytes"
	"fmt"
	"slices"
)

// draw returns paired bars for the Unary cases.
func draw(rows []*row) []byte {
	const left, width, top, step = 290, 420, 56, 26
	rows = slices.DeleteFunc(slices.Clone(rows), func(r *row) bool { return r.group != "Unary" })
	var longest float64
	for _, r := range rows {
		longest = max(longest, r.median(ours), r.median(r.bestPeer()))
	}
	var svg bytes.Buffer
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="820" height="%d" font-family="sans-serif" font-size="11">
<rect width="100%%" height="100%%" fill="white"/>
<text x="12" y="22" font-size="14" font-weight="bold">An admitted call through the unary interceptor, in nanoseconds (shorter is better)</text>
<text x="12" y="40"><tspan fill="#2b6cb0">■ grpclimit</tspan><tspan dx="12" fill="#767d87">■ go-grpc-middleware over the fastest peer in that case</tspan></text>
`, top+step*len(rows)+8)
	for i, r := range rows {
		y := top + step*i
		fmt.Fprintf(&svg, "<text x=\"12\" y=\"%d\">%s</text>\n", y+14, r.name)
		for j, impl := range []string{ours, r.bestPeer()} {
			length := width * r.median(impl) / longest
			fmt.Fprintf(&svg, "<rect x=\"%d\" y=\"%d\" width=\"%.0f\" height=\"9\" fill=\"%s\"/><text x=\"%.0f\" y=\"%d\" font-size=\"10\">%.0f %s</text>\n",
				left, y+11*j, length, []string{"#2b6cb0", "#a8aeb7"}[j], left+length+4, y+11*j+8, r.median(impl), []string{"", impl}[j])
		}
	}
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}
