name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  version:
    runs-on: ubuntu-24.04
    timeout-minutes: 5
    outputs:
      image: ${{ steps.check.outputs.image }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Check that the manifests install this tag
        id: check
        run: |
          image=$(bash -c '. tests/lab/common.sh && driver_image')
          if [[ ${image##*:} != "$GITHUB_REF_NAME" ]]; then
            echo "::error::The manifests install $image. Set the versions in deploy/chart/Chart.yaml, and run 'make manifests'."
            exit 1
          fi
          echo "image=$image" >>"$GITHUB_OUTPUT"

  test:
    needs: version
    uses: ./.github/workflows/test.yaml

  image:
    needs: [version, test]
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      - name: Build and push
        env:
          IMAGE: ${{ needs.version.outputs.image }}
          TOKEN: ${{ github.token }}
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          docker buildx build --platform linux/amd64,linux/arm64 --build-arg "VERSION=$GITHUB_REF_NAME" \
            --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" --tag "$IMAGE" --push .

  # Last, so that no release names an image that is missing.
  files:
    needs: image
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-go@v6
        with:
          go-version: "1.26"
          cache: false
      - run: make dist
      - run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes dist/*
        env:
          GH_TOKEN: ${{ github.token }}
