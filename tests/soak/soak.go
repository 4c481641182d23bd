// Package soak is what the tests of faults share with tests/soak/run, which runs them at length and sums up
// what they survived. It is also the one source of the seed, for those tests and for the property tests.
package soak

import (
	"fmt"
	"os"
	"strconv"
	"testing"
)

const defaultSeed = 1

// ReadSeed returns SEED, from which tests derive their random choices. Without it the seed is fixed, so runs repeat.
func ReadSeed() (int64, error) {
	text := os.Getenv("SEED")
	if text == "" {
		return defaultSeed, nil
	}
	seed, err := strconv.ParseInt(text, 10, 64)
	if err != nil || seed < 1 { // rapid takes 0 to mean a random seed
		return 0, fmt.Errorf("SEED is %q: set it to a whole number from 1", text)
	}
	return seed, nil
}

// Seed is ReadSeed for a test. It logs the seed, so that a failure shows it.
func Seed(t testing.TB) int64 {
	t.Helper()
	seed, err := ReadSeed()
	if err != nil {
		t.Fatal(err)
	}
	t.Logf("SEED=%d", seed)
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
