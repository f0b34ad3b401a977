# shellcheck shell=bash
# Sourced by the other scripts. Moves to the project's root, fetches DuckDB's prebuilt library, and defines
# `cargo_cdc`, which runs a cargo command against it. Everything uses the release profile, so it is compiled once.

cd "$(dirname "${BASH_SOURCE[0]}")/../.." || exit 1

duckdb_version=2.0.0-r.1

# DuckDB's makers publish the library, with JSON, Parquet and ICU, inside their Node.js packages.
fetch_duckdb() {
  local folder=$1 platform checksum scratch found
  case "$(uname -sm)" in
    "Linux x86_64") platform=linux-x64 checksum=d157576509429c3ea85b0240064a778a164606273fe8eadae0f41e907bfd8f06b815ed8e55c826d211ad9facb23468544550f366594c213105f7ccdda3abacb1 ;;
    "Linux aarch64") platform=linux-arm64 checksum=57ea0e59563caaaeede5487e8fc1dffa2c1be292f1d86b3102ca35a0604feee6dfdfc40dd451a83dc949f01c99a1bf9970b7520e0c254bb4146cc07da670a2d8 ;;
    "Darwin arm64") platform=darwin-arm64 checksum=bdacb44e6b4469433b0e6ef3d675e5c72d8a39cc256375eafb000745b92e398989bbffea8dc6414fb8a34f8a84ea6e6a1b2b8b48e8aadf0dfa4a10980292f8ca ;;
    "Darwin x86_64") platform=darwin-x64 checksum=9a43ca8dfed847ac64f2be675721d88dbc9bad0c4c5be99f5c9c25da8b522a2f1b8ab78957ec5a3a8772c6accfd9ca8f07de6ba48835a307d88c57d4c8b8bb35 ;;
    *) return 1 ;;
  esac
  mkdir -p target && scratch=$(mktemp -d target/fetch.XXXXXX) || return 1
  if (cd "$scratch" && npm pack --silent "@duckdb/node-bindings-$platform@$duckdb_version" >/dev/null); then
    found=$(cat "$scratch"/*.tgz | { sha512sum 2>/dev/null || shasum -a 512; })
    if [ "${found%% *}" != "$checksum" ]; then
      echo "error: the DuckDB package does not have its pinned checksum" >&2
      exit 1
    fi
    tar -xzf "$scratch"/*.tgz -C "$scratch" && rm -rf "$folder" && mkdir "$folder" &&
      mv "$scratch"/package/libduckdb.* "$scratch/package/LICENSE" "$folder" && touch "$folder/$duckdb_version"
  fi
  rm -rf "$scratch"
  [ -e "$folder/$duckdb_version" ]
}

if [ -n "${DUCKDB_LIB_DIR:-}" ] || [ -e "target/duckdb/$duckdb_version" ] || fetch_duckdb target/duckdb; then
  export DUCKDB_LIB_DIR=${DUCKDB_LIB_DIR:-$PWD/target/duckdb}
  cargo_features=(--no-default-features --features sources)
else
  echo "DuckDB's prebuilt library cannot be had (fetching it takes npm), so the bundled one is compiled instead." >&2
  echo "That takes about an hour of CPU, once." >&2
  cargo_features=(--features bundled)
fi

cargo_cdc() {
  local command=$1
  shift
  cargo "$command" --release --locked "${cargo_features[@]}" "$@"
}
