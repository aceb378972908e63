// Package bench measures grpclimit beside its peers. Run it with "make bench"
// and "make soak"; docs/benchmarks.md has the method and the figures.
package bench
