// Package regression has only tests. Each file covers one class of bug that spans several
// packages, through the public API.
package regression
