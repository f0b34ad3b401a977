//! Lets a binary that is linked to a prebuilt DuckDB find it with no environment variable.

use std::env;

fn main() {
    println!("cargo::rerun-if-env-changed=DUCKDB_LIB_DIR");
    let (None, Ok(folder)) = (env::var_os("CARGO_FEATURE_BUNDLED"), env::var("DUCKDB_LIB_DIR")) else { return };
    let origin = if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos") { "@loader_path" } else { "$ORIGIN" };
    for path in [format!("{origin}/../lib"), format!("{origin}/../duckdb"), folder] {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{path}");
    }
}
