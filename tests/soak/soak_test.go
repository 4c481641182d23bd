package soak

import "testing"

func TestTheSeedIsFixedUnlessGiven(t *testing.T) {
	const refused = 0
	for text, want := range map[string]int64{"": defaultSeed, "7": 7, "0": refused, "-1": refused, "x": refused} {
		t.Setenv("SEED", text)
		if seed, err := ReadSeed(); seed != want || (err != nil) != (want == refused) {
			t.Errorf("SEED=%q gives %d, want %d: %v", text, seed, want, err)
		}
	}
}
