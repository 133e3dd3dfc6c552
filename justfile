# Run these with `e2e/run RECIPE`, which installs the tools first.
# Always --workspace: building one package alone would compile the dependencies again with other features.

set shell := ["bash", "-euo", "pipefail", "-c"]
set positional-arguments

# Names the testbed; several can run side by side.
export TESTBED := env("TESTBED", "quorate")

# How the operators on the testbed are built: dev or release.
profile := env("PROFILE", "dev")
package_profile := env("PROFILE", "release")
target := join(justfile_directory(), env("CARGO_TARGET_DIR", "target"))
cluster := justfile_directory() / "e2e/testbed/cluster"
operators := "cluster-operator backup-operator restore-operator"
just := quote(just_executable()) + " --justfile " + quote(justfile())
# The features only add tests. With the same ones in every recipe, each crate is compiled once.
everything := "--workspace --all-features"
build_journeys := "cargo test " + everything + " --test journeys"
build_chaos := "cargo test " + everything + " --bench chaos --profile " + profile
build_bench := "cargo test " + everything + " --bench figures --profile " + profile
# The release that users run, as a commit.
release := "19acc0c"
release_dir := target / "releases" / release
# These journeys need more than the testbed, and have recipes of their own.
skip_special := "--skip versions:: --skip enforcer:: --skip from_release::"

_list:
    @{{ just }} --list --unsorted

# Create, back up and restore a cluster: on the testbed, or with --kubeconfig FILE --image REF on your own
[no-cd]
demo *options: (_build "dev")
    #!/bin/bash
    set -euo pipefail
    [ $# = 0 ] || exec "{{ target }}/debug/demo" "$@"
    {{ just }} _load _load-store
    exec "{{ cluster }}" run "{{ target }}/debug/demo"

# Everything that CI runs, on a testbed of its own that is removed afterwards
test: lint drift alerts (_with-servers "--lib --bins --test simulator --test imports --test fixtures --test replay --test plugin") (_with-servers "--doc")
    #!/bin/bash
    set -euo pipefail
    export TESTBED=$TESTBED-test
    trap '"{{ cluster }}" down' EXIT
    "{{ cluster }}" down
    {{ just }} demo
    "{{ cluster }}" run kubectl delete namespace quorate-demo --wait=false
    {{ just }} journeys

# All that needs no testbed: lints, generated files, unit tests
check: lint drift
    cargo test --workspace

# Test the charts' alert rules with promtool
alerts:
    e2e/alerts/run

# Run the simulator on many seeds
simulate seeds="100000":
    SIM_SEEDS="$1" cargo test --release --workspace --test simulator no_faults

# Give each reader of outside data many damaged inputs; `cargo test` gives 300
fuzz cases="20000":
    FUZZ_CASES="$1" cargo test {{ everything }} --no-fail-fast --lib --bins -- fuzz --show-output

# Hold the simulator's rules, and the change log's replay, against each real etcd of the testbed and EXTRA_ETCD
conformance: (_with-servers "--lib --bins --test simulator --test replay -- real_etcd")

# Hold the object store client against MinIO, SeaweedFS and Azurite on loopback
stores: (_with-servers "--lib store::tests::real")

_with-servers arguments:
    #!/bin/bash
    set -euo pipefail
    . e2e/testbed/common.sh
    e2e/testbed/tools testbed
    ETCD_PROGRAMS=$(printf '%s\n' "$TOOLS"/*/usr/bin/etcd ${EXTRA_ETCD:+"$EXTRA_ETCD"/*/etcd} | paste -sd:)
    export ETCD_PROGRAMS PATH=$TOOLS/servers/bin:$TOOLS/storage/bin:$TOOLS/azurite/node_modules/.bin:$PATH
    cargo test {{ everything }} {{ arguments }}

# The dependencies' licences, bans and sources; the release workflow and its scripts
lint-packages:
    e2e/testbed/tools lint
    cargo deny --locked check --hide-inclusion-graph licenses bans sources
    actionlint .github/workflows/*.yaml
    shellcheck tools/{package,picture}
    tools/package version

# rustfmt, clippy, shellcheck, the charts and lint-packages
lint: lint-packages
    cargo fmt --all --check
    cargo clippy --workspace --all-targets --all-features --locked -- -D warnings
    cargo check --workspace --locked
    cargo check --package kubectl-quorate --locked
    if cargo tree --locked --package kubectl-quorate --edges normal,build --prefix none | grep -E '^(etcd-client|prost-build|axum) '; then echo "the plugin must build with no protoc and no process runtime" >&2; exit 1; fi
    shellcheck --external-sources --source-path=SCRIPTDIR .ci/run tools/{manifests,protoc} e2e/run e2e/alerts/run e2e/testbed/{cluster,image,tools,volume,*.sh}
    helm lint --quiet --strict charts/*
    helm lint --quiet --strict charts/etcd-cluster --values e2e/every-cluster-value.yaml
    for chart in charts/*-operator; do diff --recursive --exclude _operator.tpl charts/cluster-operator/templates "$chart/templates"; done

# Write the CRDs and docs/api.md from the Rust types, and copy the cluster chart's shared templates to the other charts
generate: (_build "dev")
    "{{ target }}/debug/apidoc" >docs/api.md
    "{{ target }}/debug/crdgen" charts
    for chart in charts/{backup,restore}-operator; do cp charts/cluster-operator/templates/{*.yaml,*.txt,_helpers.tpl} "$chart/templates"; done

# Fail if a committed CRD, or docs/api.md, is not what the Rust types give
drift: (_build "dev")
    #!/bin/bash
    set -euo pipefail
    fresh=$(mktemp -d)
    trap 'rm -rf "$fresh"' EXIT
    cp -r charts/. "$fresh"
    rm -f "$fresh"/*/crd.yaml
    "{{ target }}/debug/crdgen" "$fresh"
    diff --recursive --unified charts "$fresh" || { echo "the CRDs are out of date; run: e2e/run generate" >&2; exit 1; }
    "{{ target }}/debug/apidoc" | diff --unified docs/api.md - || { echo "docs/api.md is out of date; run: e2e/run generate" >&2; exit 1; }

# Write plain manifests, CRDs included, that install all three operators: DIR [NAME:TAG]
[no-cd]
manifests dir image="":
    @{{ quote(justfile_directory() / "tools/manifests") }} "$1" "$2"

# Start the testbed: [--domain NAME] [--dns-cache SECONDS] [--ipv6]
up *options: (_build "dev")
    @PROVISIONER="{{ target }}/debug/provisioner" "{{ cluster }}" up "$@"

# Open a shell for docs/getting-started.md: the testbed, with the image that `package` wrote and no operators
playground: up _load-store
    #!/bin/bash
    set -euo pipefail
    . e2e/testbed/common.sh
    [ -e "{{ target }}/dist/SHA256SUMS" ] || die "there are no packages yet; run: e2e/run package"
    e2e/testbed/tools prometheus
    gunzip --stdout "{{ target }}"/dist/quorate-image-*.tar.gz >"{{ target }}/image/playground.tar"
    "{{ cluster }}" load "{{ target }}/image/playground.tar"
    cd "$(mktemp -d)" && cp "{{ target }}"/dist/* .
    PATH=$TOOLS/prometheus/usr/bin:$PATH exec "{{ cluster }}" run bash --norc

# Stop the testbed and delete all that it held
down:
    @"{{ cluster }}" down

# Run a command where it reaches the testbed, such as: inside kubectl get pods -A
[no-cd]
inside +command:
    @"{{ cluster }}" run "$@"

# Write the release image quorate:dev to target/image/quorate.tar
image: (_pack "release" "quorate.tar")

# Write the image, the charts, plain manifests and the plugin to target/dist, with checksums: [NAME:TAG of the image]
package name="": (_pack package_profile "package.tar")
    #!/bin/bash
    set -euo pipefail
    dist="{{ target }}/dist" version=$(tools/package version)
    rm -rf "$dist"
    tools/package image "$dist" "${1:-quorate:$version}" "{{ target }}/image/package.tar"
    tools/package install "$dist" "${1:-quorate:$version}"
    tools/package plugin "$dist" "{{ target }}/{{ if package_profile == "dev" { "debug" } else { package_profile } }}/kubectl-quorate"
    tools/package sums "$dist"
    echo "wrote the packages of ${1:-quorate:$version} to $dist:" && ls "$dist"

# Build the operators, and install or restart them on the testbed
deploy: _load
    #!/bin/bash
    set -euo pipefail
    inside() { "{{ cluster }}" run "$@"; }
    inside kubectl apply --filename e2e/namespace.yaml >/dev/null
    for operator in {{ operators }}; do
      inside helm upgrade --install "$operator" "charts/$operator" --namespace quorate-system \
        --values e2e/values.yaml --force-conflicts >/dev/null
    done
    inside kubectl --namespace quorate-system rollout status deployment --timeout 3m

# Deploy, then run the journeys whose names contain a filter, or all but the slow ones
journeys *filters: deploy
    @{{ just }} rerun --skip slow:: {{ skip_special }} "$@"

# Deploy, then run the slow journeys, or those whose names contain the filter
slow filter="slow::": deploy
    @e2e/testbed/tools prometheus
    @{{ just }} rerun --skip elsewhere:: {{ skip_special }} "$1"

# Deploy, then run `upgrades`, and the journeys on etcd 3.6, 3.7 and 3.4. Needs EXTRA_ETCD
versions: upgrades (journeys-on "3.6.14") (journeys-on "3.7.1") (journeys-on "3.4.23")

# Deploy, then take clusters through etcd 3.5, 3.6 and 3.7, and back. Needs EXTRA_ETCD
upgrades: (_has-etcd "3.5.33 3.6.14 3.7.1") deploy
    @{{ just }} rerun versions::

# As `journeys`, on another version of etcd
journeys-on version *filters: (_has-etcd version) deploy
    @JOURNEY_ETCD=$1 {{ just }} rerun --skip slow:: {{ skip_special }} "${@:2}"

_has-etcd versions: up
    @"{{ cluster }}" has-etcd {{ versions }}

# Deploy, then run the life cycle with NetworkPolicies enforced. Needs EXTRA_ENFORCER
enforced: deploy
    #!/bin/bash
    set -euo pipefail
    trap '"{{ cluster }}" stop-enforcer' EXIT
    "{{ cluster }}" start-enforcer
    {{ just }} rerun enforcer::

# Install the last release, put it to work, and upgrade it to this tree under writers
from-release: _build-release deploy
    @"{{ cluster }}" load "{{ release_dir }}/image.tar"
    @RELEASE_DIR="{{ release_dir }}" {{ just }} rerun from_release::

# Cargo would confuse the two trees' crates in one target folder, so the release gets a copy of the compiled
# dependencies. Its files are unpacked as new, so that its own crates are compiled again.
_build-release: (_build "dev")
    #!/bin/bash
    set -euo pipefail
    dir="{{ release_dir }}"
    [ ! -e "$dir/image.tar" ] || exit 0
    rm -rf "$dir"
    mkdir -p "$dir"/{source,target/debug/deps}
    cp -a "{{ target }}"/debug/{.fingerprint,build} "$dir/target/debug"
    cp -a "{{ target }}"/debug/deps/*.{d,rlib,rmeta,so} "$dir/target/debug/deps"
    git archive {{ release }} | tar --extract --touch --directory "$dir/source"
    (cd "$dir/source" && cargo build {{ everything }} --locked --bin '*-operator' --target-dir "$dir/target")
    {{ just }} _image "$dir/target/debug" "$dir/target/image.tar" quorate:{{ release }}
    mv "$dir/source/charts" "$dir/target/image.tar" "$dir"
    rm -rf "$dir"/{source,target}

# Run the life cycle in another DNS domain, on IPv6 alone and behind a DNS cache, each on a testbed of its own
networks: (_elsewhere "another_domain" "--domain corp.test") (_elsewhere "ipv6" "--ipv6") (_elsewhere "behind_a_dns_cache" "--dns-cache 30")

_elsewhere journey options:
    #!/bin/bash
    set -euo pipefail
    export TESTBED=$TESTBED-network
    trap '"{{ cluster }}" down' EXIT
    "{{ cluster }}" down
    {{ just }} up {{ options }}
    {{ just }} deploy
    {{ just }} rerun --nocapture elsewhere::{{ journey }}

# Deploy, then print the figures of docs/benchmarks.md: [FILTER]... [--skip FILTER] [--repeats N]. Measure with PROFILE=release
bench *arguments: deploy
    {{ build_bench }} --no-run
    @"{{ cluster }}" run {{ build_bench }} --offline -- "$@"

# Deploy, then inject faults under clients and check that nothing is lost: [--seed N] [--storms N] [--help]
chaos *arguments: deploy
    #!/bin/bash
    set -euo pipefail
    {{ build_chaos }} --no-run
    # Real members do not wait for the cores of the control plane and of their clients.
    trap '"{{ cluster }}" weigh-nodes 1' EXIT
    "{{ cluster }}" weigh-nodes 8
    "{{ cluster }}" run {{ build_chaos }} --offline -- "$@"

# Run journeys against the operators as last deployed; takes the test runner's arguments
rerun *arguments:
    {{ build_journeys }} --no-run
    @"{{ cluster }}" run kubectl delete namespaces --selector quorate.test/journey --wait=false >/dev/null
    @RUST_TEST_THREADS=${RUST_TEST_THREADS:-200} "{{ cluster }}" run {{ build_journeys }} --offline -- "$@"

_load: up (_pack profile "testbed.tar")
    @"{{ cluster }}" load "{{ target }}/image/testbed.tar"
    @"{{ cluster }}" run kubectl --namespace quorate-system delete pods --all >/dev/null

# The testbed can pull nothing, so the MinIO of the tool cache stands in for the example's image.
_load-store:
    #!/bin/bash
    set -euo pipefail
    . e2e/testbed/common.sh
    e2e/testbed/image "{{ target }}/image/store.tar" "$(sed -n 's/^ *image: //p' examples/store.yaml)" \
      '"Cmd": ["minio"]' "$TOOLS/servers/bin/minio=/usr/bin/minio"
    "{{ cluster }}" load "{{ target }}/image/store.tar"

# An optimised program takes minutes to link, so only those that are shipped get one.
_build profile:
    cargo build {{ everything }} --profile {{ profile }} {{ if profile == "dev" { "--bins" } else { "--bin '*-operator' --bin kubectl-quorate" } }}

_pack profile archive: (_build profile) (_image (target / if profile == "dev" { "debug" } else { profile }) (target / "image" / archive) "quorate:dev")

_image programs archive name:
    #!/bin/bash
    set -euo pipefail
    . e2e/testbed/common.sh
    [ "$(uname -s)" = Linux ] || die "the image holds this machine's own binaries, so it must be built on Linux"
    stripped=$(mktemp -d)
    trap 'rm -rf "$stripped"' EXIT
    files=("$TOOLS/base/ssl/cacert.pem=/etc/ssl/certs/ca-certificates.crt")
    for operator in {{ operators }}; do
      strip -o "$stripped/$operator" "$1/$operator"
      files+=("$stripped/$operator=/usr/local/bin/$operator" "link:$operator=/usr/local/bin/etcd-${operator#cluster-}")
    done
    IMAGE_ENV=$(sed -n 's/^ENV //p' Dockerfile) e2e/testbed/image "$2" "$3" '"User": "65532:65532"' "${files[@]}"
    echo "wrote $3 to $2"
