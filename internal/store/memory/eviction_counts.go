package memory

// evictionGroup is one limit's keys from one network prefix.
type evictionGroup struct {
	salt    uint64
	network uint8
}

// evictionCounts counts the new keys that found a shard full. Its zero value is ready.
type evictionCounts struct {
	byGroup map[evictionGroup]int
	byLimit map[uint64]int // by salt
}

// groupCounts is the count of one group, and that of its whole limit.
type groupCounts struct {
	evictionGroup
	ofGroup, ofLimit int
}

func (c *evictionCounts) add(group evictionGroup) groupCounts {
	if c.byGroup == nil {
		c.byGroup, c.byLimit = map[evictionGroup]int{}, map[uint64]int{}
	}
	c.byGroup[group]++
	c.byLimit[group.salt]++
	return groupCounts{group, c.byGroup[group], c.byLimit[group.salt]}
}

// exceeds reports whether a key of group should be displaced for one of other. Between
// limits their own counts decide, as a flood may come from every network. Within a
// limit, a margin keeps similar groups from displacing each other's keys.
func (c *evictionCounts) exceeds(group evictionGroup, other groupCounts) bool {
	switch {
	case group == other.evictionGroup:
		return false
	case group.salt == other.salt:
		return c.byGroup[group] > 2*other.ofGroup
	}
	return c.byLimit[group.salt] > other.ofLimit && c.byGroup[group] > 0
}
