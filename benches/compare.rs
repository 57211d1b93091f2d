//! `cargo bench -p limiter-benches [-- [--write | --ours] FILTER...]` prints the tables. `--write`
//! also puts their rows into the manual, and `--ours` leaves the peers out of `staying up`.

use std::path::Path;
use std::process::ExitCode;

use limiter_benches::Options;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/benchmarks.md");

fn main() -> ExitCode {
    // Cargo passes `--bench`.
    let (flags, filters): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let has = |name| flags.iter().any(|flag| flag == name);
    let options = Options {
        filters: &filters,
        only_ours: has("--ours"),
        heap: Path::new(env!("CARGO_BIN_EXE_heap")),
        server: Path::new(env!("CARGO_BIN_EXE_server")),
        page: has("--write").then_some(Path::new(PAGE)),
    };
    match limiter_benches::compare(&options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
