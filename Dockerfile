# The worker needs --privileged and a volume at /var/lib/envworker. The hub needs neither. See docs/deploy.md.
ARG BUILD_IMAGE=golang:1.27-trixie
ARG BASE_IMAGE=debian:trixie-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG VERSION=dev
RUN make build VERSION="$VERSION"

FROM ${BASE_IMAGE}
# The first line is for the worker. The rest is what sandboxes find with `image: host`.
ARG PACKAGES="runc e2fsprogs tini ca-certificates \
    bash git curl python3 python3-pip python3-venv python-is-python3 jq less make patch procps unzip xz-utils"
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends $PACKAGES \
    && rm -rf /var/lib/apt/lists/*
COPY --from=build /src/bin/envworker /src/bin/envworker-guest /src/bin/envworker-shim /usr/local/bin/
# `dev` and `doctor` make a temporary state directory, which must be on the volume too.
ENV TMPDIR=/var/lib/envworker
RUN mkdir -m 700 $TMPDIR
# Shims leave their parent, so process 1 must reap them.
ENTRYPOINT ["tini", "--", "envworker"]
CMD ["run"]
