//! Our crates beside their peers: the same work, in the same binary, in turns.
//!
//! To add a group, write a module under `groups` that returns its rows and list it in
//! `groups::all`.

mod groups;
mod keys;
mod row;
mod table;
mod timing;

use std::path::Path;
use std::process::ExitCode;

pub use groups::memory::print_heap_scores;

use groups::overload;
use table::Table;

/// Measures and prints the rows whose name contains one of `filters`, or all of them if there is no
/// filter.
///
/// `heap` is the path of this package's `heap` program. A missed target is reported, not an error;
/// a wrong verdict panics.
pub fn compare(filters: &[String], heap: &Path) -> ExitCode {
    let wanted =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    let (rows, skipped): (Vec<_>, Vec<_>) =
        groups::all(heap).into_iter().partition(|row| wanted(&row.name));
    if rows.is_empty() && !wanted(overload::NAME) {
        eprintln!("No row's name contains any of {filters:?}. The rows are:");
        skipped.iter().for_each(|row| eprintln!("  {}", row.name));
        eprintln!("  {}", overload::NAME);
        return ExitCode::FAILURE;
    }
    if !rows.is_empty() {
        let mut table = Table::start();
        for row in &rows {
            table.print(row, &row.measure());
        }
        table.finish();
    }
    if wanted(overload::NAME) {
        overload::print();
    }
    ExitCode::SUCCESS
}
