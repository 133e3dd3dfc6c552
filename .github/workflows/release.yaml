# On a tag such as v0.1.0: pushes the image for amd64 and arm64, and drafts a release with the packages.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  RUSTUP_TOOLCHAIN: "1.95"

jobs:
  packages:
    # The oldest runner, because the plugin needs a glibc at least as new as the one that it was built with.
    runs-on: ubuntu-22.04
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(tools/package version)"
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
      - run: e2e/run check
      - run: e2e/run package "ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
      - name: Leave the plugin to the job that links OpenSSL into it
        run: rm target/dist/kubectl-quorate-*
      - uses: actions/upload-artifact@v4
        with: {name: packages, path: target/dist, if-no-files-found: error}

  arm64-image:
    runs-on: ubuntu-22.04-arm
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile default
      - run: e2e/run package "ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}"
      - uses: actions/upload-artifact@v4
        with: {name: arm64-image, path: target/dist/quorate-image-*, if-no-files-found: error}

  plugin:
    strategy:
      matrix:
        runner: [ubuntu-22.04, ubuntu-22.04-arm, macos-latest]
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal
      # With OpenSSL linked in, since a user's machine may have none.
      - run: cargo build --release --locked --package kubectl-quorate --package quorate-net --features openssl/vendored
      - run: tools/package plugin dist target/release/kubectl-quorate
      - uses: actions/upload-artifact@v4
        with: {name: "plugin-${{ matrix.runner }}", path: dist, if-no-files-found: error}

  publish:
    needs: [packages, arm64-image, plugin]
    runs-on: ubuntu-latest
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: tools/package sums dist
      - name: Push each architecture's image, and a list of both under the version
        shell: bash
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:${GITHUB_REF_NAME#v}
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          for architecture in amd64 arm64; do
            gunzip --stdout dist/quorate-image-*-linux-"$architecture".tar.gz | docker load
            test "$(docker image inspect --format '{{.Architecture}}' "$image")" = "$architecture"
            docker tag "$image" "$image-$architecture"
            docker push "$image-$architecture"
          done
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
      - run: gh release create "$GITHUB_REF_NAME" dist/* --draft --verify-tag --generate-notes
