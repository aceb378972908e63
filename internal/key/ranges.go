package key

import (
	"cmp"
	"fmt"
	"math"
	"math/bits"
	"net/netip"
	"slices"
	"strings"

	"github.com/grpclimit/grpclimit/internal/spelling"
)

// Range is the address or network keys within a prefix.
type Range struct {
	// Label is the usual way to write it.
	Label       string
	source      *Source
	first, last uint64
}

// HasRange reports whether k is an address or a network.
func HasRange(k Key) bool { return k.text == "" && !k.IsZero() && !IsUnknown(k) }

// RangeOf returns the range of one such key.
func RangeOf(k Key) Range { return Range{string(AppendLabel(nil, k)), k.source, k.number, k.number} }

// ParseRange reads a label such as "ip:10.0.0.0/8". It is not ok if the label is
// no prefix, or f has no such keys. [Finder.Parse] then says why.
func (f *Finder) ParseRange(label string) (r Range, ok bool, err error) {
	name, value, _ := strings.Cut(label, ":")
	prefix, invalid := netip.ParsePrefix(strings.TrimSpace(value))
	i := slices.IndexFunc(f.Sources, func(s *Source) bool {
		return (s.Style == Address || s.Style == Network) && s.answersTo(strings.TrimSpace(name), value, func(a, b string) bool { return spelling.Fold(a) == spelling.Fold(b) })
	})
	if invalid != nil || i < 0 {
		return r, false, nil
	}
	if prefix = prefix.Masked(); prefix.Addr().Is4In6() {
		prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
	}
	first := OfAddress(prefix.Addr())
	if f.Sources[i].Style == Network {
		first = networkOf(prefix.Addr())
	}
	switch own := prefixOf(first); {
	case own.Addr().Is4() != prefix.Addr().Is4():
		return r, true, fmt.Errorf("the addresses in %v carry IPv4 ones, and count as those: write the IPv4 network", prefix)
	case prefix.Bits() > own.Bits():
		return r, true, fmt.Errorf("%v is smaller than one client, which is a /%d: write %v", prefix, own.Bits(), own)
	case prefix == own:
		return RangeOf(first), true, nil
	}
	hosts := uint64(math.MaxUint64) >> (prefix.Bits() + max(64-prefix.Addr().BitLen(), 0))
	return Range{first.source.Name + ":" + prefix.String(), first.source, first.number, first.number | hosts}, true, nil
}

// Ranges finds the narrowest of some ranges that holds a key.
type Ranges struct {
	families []partition
	wider    []int32
}

// partition cuts one source's numbers into stretches that each have one answer.
type partition struct {
	source *Source
	starts []uint64
	// owners has the narrowest range over each stretch, or -1.
	owners []int32
	// The numbers from base are cut into about as many equal parts, by shift. For each,
	// guide has the stretch that it starts in, which spares most of a binary search.
	guide []int32
	base  uint64
	shift int
}

// NewRanges indexes ranges that are all different.
func NewRanges(all []Range) Ranges {
	order := make([]int32, len(all))
	for i := range order {
		order[i] = int32(i)
	}
	slices.SortFunc(order, func(i, j int32) int {
		a, b := &all[i], &all[j]
		return cmp.Or(cmp.Compare(a.source.Space, b.source.Space), cmp.Compare(a.first, b.first), cmp.Compare(b.last, a.last))
	})
	r := Ranges{wider: make([]int32, len(all))}
	for len(order) > 0 {
		p, open := partition{source: all[order[0]].source, starts: []uint64{0}, owners: []int32{-1}}, int32(-1)
		// Prefixes nest, so those that are open are a chain from the narrowest.
		closeBefore := func(number uint64) {
			for ; open >= 0 && all[open].last < number; open = r.wider[open] {
				p.cut(all[open].last+1, r.wider[open])
			}
		}
		for ; len(order) > 0 && all[order[0]].source == p.source; order = order[1:] {
			next := order[0]
			closeBefore(all[next].first)
			r.wider[next], open = open, next
			p.cut(all[next].first, next)
		}
		closeBefore(math.MaxUint64)
		p.makeGuide()
		r.families = append(r.families, p)
	}
	return r
}

func (p *partition) cut(start uint64, owner int32) {
	if last := len(p.starts) - 1; p.starts[last] == start {
		p.owners[last] = owner
	} else {
		p.starts, p.owners = append(p.starts, start), append(p.owners, owner)
	}
}

func (p *partition) makeGuide() {
	last := len(p.starts) - 1
	p.base = p.starts[min(1, last)]
	width := p.starts[last] - p.base
	p.shift = max(bits.Len64(width)-bits.Len(uint(last)), 0)
	p.guide = []int32{0} // the first part takes in what is below base
	for part, stretch := uint64(1), 0; part <= width>>p.shift; part++ {
		for stretch < last && p.starts[stretch+1] <= p.base+part<<p.shift {
			stretch++
		}
		p.guide = append(p.guide, int32(stretch))
	}
	p.guide = append(p.guide, int32(last))
}

// Narrowest returns the index of the narrowest range that holds k, or -1.
func (r *Ranges) Narrowest(k Key) int {
	for i := range r.families {
		if p := &r.families[i]; p.source == k.source {
			part := min((max(k.number, p.base)-p.base)>>p.shift, uint64(len(p.guide)-2))
			stretch := int(p.guide[part])
			later, exact := slices.BinarySearch(p.starts[stretch+1:p.guide[part+1]+1], k.number)
			if exact {
				later++
			}
			return int(p.owners[stretch+later])
		}
	}
	return -1
}

// Wider returns the index of the narrowest range around another, or -1.
func (r *Ranges) Wider(index int) int { return int(r.wider[index]) }
