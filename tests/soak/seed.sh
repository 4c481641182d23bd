# shellcheck shell=bash
# Sourced after tests/lab/common.sh. The tests read SEED through soak.go.

new_seed() { echo $((RANDOM * 32768 + RANDOM + 1)); }

check_seed() { [[ $SEED =~ ^[1-9][0-9]{0,17}$ ]] || die "SEED is '$SEED': give a whole number from 1, of up to 18 digits"; }
