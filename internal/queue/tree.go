package queue

import "math/rand/v2"

// node is a waiter's entry in a treap, a binary search tree that random weights keep
// balanced. With each subtree's sum of tokens, the tokens ahead of any waiter take
// logarithmic time to find, wherever waiters join and leave. A nil node is an empty tree.
type node struct {
	waiter *Waiter
	// order is unique. Lower goes first.
	order       uint64
	weight      uint32
	tokens, sum float64
	left, right *node
}

func newNode(w *Waiter, order uint64, tokens float64) *node {
	return &node{waiter: w, order: order, weight: rand.Uint32(), tokens: tokens, sum: tokens}
}

func (n *node) total() float64 {
	if n == nil {
		return 0
	}
	return n.sum
}

func (n *node) withChildren(left, right *node) *node {
	n.left, n.right, n.sum = left, right, left.total()+n.tokens+right.total()
	return n
}

// split returns the trees of the orders below order, and of the rest.
func (n *node) split(order uint64) (below, rest *node) {
	if n == nil {
		return nil, nil
	}
	if n.order < order {
		below, rest = n.right.split(order)
		return n.withChildren(n.left, below), rest
	}
	below, rest = n.left.split(order)
	return below, n.withChildren(rest, n.right)
}

// join needs every order in first to be below every order in second.
func join(first, second *node) *node {
	switch {
	case first == nil:
		return second
	case second == nil:
		return first
	case first.weight > second.weight:
		return first.withChildren(first.left, join(first.right, second))
	}
	return second.withChildren(join(first, second.left), second.right)
}

func (n *node) insert(added *node) *node {
	below, rest := n.split(added.order)
	return join(join(below, added), rest)
}

func (n *node) remove(order uint64) *node {
	below, rest := n.split(order)
	_, above := rest.split(order + 1)
	return join(below, above)
}

// sumBelow returns the tokens of the orders below order.
func (n *node) sumBelow(order uint64) (tokens float64) {
	for n != nil {
		if n.order < order {
			tokens, n = tokens+n.left.total()+n.tokens, n.right
		} else {
			n = n.left
		}
	}
	return tokens
}

// findFirst returns the node with the lowest order that is at least order, or nil.
func (n *node) findFirst(order uint64) (first *node) {
	for n != nil {
		if n.order < order {
			n = n.right
		} else {
			first, n = n, n.left
		}
	}
	return first
}

func (n *node) forEach(visit func(*Waiter)) {
	if n != nil {
		n.left.forEach(visit)
		visit(n.waiter)
		n.right.forEach(visit)
	}
}
