# docker buildx build --platform linux/amd64,linux/arm64 --build-arg VERSION=v0.2.0 .
ARG GO_IMAGE=docker.io/library/golang:1.26
ARG TOOLS_IMAGE=docker.io/library/debian:bookworm-slim

# Cross-compiles on the builder's own architecture, which is much faster than emulation.
FROM --platform=$BUILDPLATFORM $GO_IMAGE AS driver
WORKDIR /src
COPY go.mod go.sum ./
COPY cmd cmd
COPY pkg pkg
ARG TARGETARCH
ARG VERSION=dev
RUN --mount=type=cache,target=/go/pkg/mod --mount=type=cache,target=/root/.cache/go-build \
    CGO_ENABLED=0 GOOS=linux GOARCH=$TARGETARCH \
    go build -trimpath -ldflags "-s -w -X main.version=$VERSION" -o /localpath-csi ./cmd/localpath-csi

FROM $TOOLS_IMAGE AS tools
COPY deploy/image/rootfs /usr/local/bin/rootfs
RUN apt-get update && \
    apt-get install -y --no-install-recommends $(bash /usr/local/bin/rootfs --tools | cut -d: -f2) && \
    bash /usr/local/bin/rootfs /rootfs

FROM scratch
COPY --from=tools /rootfs/ /
COPY --from=driver /localpath-csi /bin/localpath-csi
ENV PATH=/bin
ENTRYPOINT ["/bin/localpath-csi"]
