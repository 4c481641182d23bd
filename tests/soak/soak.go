// Package soak is what the tests of faults share with tests/soak/run, which runs them at length and sums up
// what they survived.
package soak

import (
	"os"
	"strconv"
	"testing"
)

const defaultSeed = 1

// Seed returns SOAK_SEED, from which a test derives all its random choices. It is fixed unless set.
func Seed(t testing.TB) int64 {
	t.Helper()
	seed := int64(defaultSeed)
	if text := os.Getenv("SOAK_SEED"); text != "" {
		var err error
		if seed, err = strconv.ParseInt(text, 10, 64); err != nil {
			t.Fatalf("SOAK_SEED is %q: set it to a whole number", text)
		}
	}
	t.Logf("SOAK_SEED=%d", seed)
	return seed
}

// Long tells whether SOAK_LONG=1 asks for the long run instead of the short one that CI makes.
func Long() bool { return os.Getenv("SOAK_LONG") == "1" }

// Survived adds count to the row of a fault in the table, unless the test has failed. Call it after the checks.
func Survived(t testing.TB, fault string, count int) {
	t.Helper()
	if !t.Failed() {
		t.Logf("survived: %s = %d", fault, count)
	}
}
