name: Soak

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      seed:
        description: The seed of a run to repeat (empty for a new one)

permissions:
  contents: read

jobs:
  soak:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The container is the one in test.yaml, which says why it needs these options.
      - name: Run make soak on Debian
        timeout-minutes: 345 # leaves time to keep the log
        env:
          SEED: ${{ inputs.seed }}
        run: |
          docker run --rm --init --privileged --cgroupns host --volume /dev:/dev --volume /tmp --volume /var/tmp \
            --volume "$PWD:/src" --workdir /src --env GOFLAGS=-buildvcs=false --env SEED golang:1.26-bookworm make soak
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: soak.log
          path: bin/soak.log
