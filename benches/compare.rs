//! `cargo bench -p limiter-benches [-- [--write] FILTER...]` prints the tables, and with `--write`
//! also puts their rows into the manual.

use std::path::Path;
use std::process::ExitCode;

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/benchmarks.md");

fn main() -> ExitCode {
    // Cargo passes `--bench`.
    let (flags, filters): (Vec<_>, Vec<_>) =
        std::env::args().skip(1).partition(|argument| argument.starts_with("--"));
    let page = flags.iter().any(|flag| flag == "--write").then_some(Path::new(PAGE));
    match limiter_benches::compare(&filters, Path::new(env!("CARGO_BIN_EXE_heap")), page) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}
