//! `cargo bench -p limiter-benches [-- FILTER...]` prints the table.

use std::path::Path;
use std::process::ExitCode;

fn main() -> ExitCode {
    // Cargo passes `--bench`.
    let filters: Vec<_> =
        std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    limiter_benches::compare(&filters, Path::new(env!("CARGO_BIN_EXE_heap")))
}
