# The three operators in one image. `e2e/run image` makes its like with no Docker engine.
FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry --mount=type=cache,target=/src/target \
    cargo build --release --locked --package cluster-operator --package backup-operator --package restore-operator \
 && mkdir /out \
 && cp target/release/cluster-operator target/release/backup-operator target/release/restore-operator /out
# The names that the manifests of coreos/etcd-operator run.
RUN ln -s cluster-operator /out/etcd-operator \
 && ln -s backup-operator /out/etcd-backup-operator \
 && ln -s restore-operator /out/etcd-restore-operator

# glibc, libgcc, OpenSSL and a CA bundle, with no shell. Its Debian must not be older than the one that builds.
FROM gcr.io/distroless/cc-debian12
COPY --from=build /out/ /usr/local/bin/
# glibc gives threads heaps of their own, and each would keep its own peak.
ENV MALLOC_ARENA_MAX=1
USER 65532:65532
