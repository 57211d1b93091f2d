//! Our crates beside their peers: the same work, in the same binary, in turns.
//!
//! To add a group, write a module under `groups` that returns its rows and list it in
//! `groups::all`.

mod groups;
mod keys;
mod page;
mod row;
mod table;
mod timing;

use std::error::Error;
use std::fs;
use std::path::Path;

pub use groups::memory::print_heap_scores;

use groups::{overload, wrk};
use page::Sheet;
use table::Table;

/// Measures and prints the rows whose name contains one of `filters`, or all of them if there is no
/// filter.
///
/// `heap` is the path of this package's `heap` program. The results replace the same rows in the
/// tables of `page`. A missed target is reported, not an error; a wrong verdict panics.
pub fn compare(filters: &[String], heap: &Path, page: Option<&Path>) -> Result<(), Box<dyn Error>> {
    let wanted =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| name.contains(filter));
    let (rows, skipped): (Vec<_>, Vec<_>) =
        groups::all(heap).into_iter().partition(|row| wanted(&row.name));
    if rows.is_empty() && !wanted(overload::NAME) {
        let names: Vec<_> = skipped.iter().map(|row| &*row.name).chain([overload::NAME]).collect();
        let names = names.join("\n  ");
        return Err(
            format!("No row's name contains any of {filters:?}. The rows are:\n  {names}").into()
        );
    }
    if rows.iter().any(|row| row.name.starts_with(wrk::GROUP)) && !wrk::is_installed() {
        return Err("The wrk rows need `wrk` on PATH. Install it, or name other rows.".into());
    }
    let publish = |sheet: &Sheet| page.map_or(Ok(()), |page| write(sheet, page));
    if !rows.is_empty() {
        let mut table = Table::start();
        for row in &rows {
            table.print(row, &row.measure());
        }
        table.finish(&skipped).iter().try_for_each(publish)?;
    }
    if wanted(overload::NAME) {
        publish(&overload::print())?;
    }
    Ok(())
}

fn write(sheet: &Sheet, page: &Path) -> Result<(), String> {
    let update = || -> Result<(), Box<dyn Error>> {
        Ok(fs::write(page, sheet.merge_into(&fs::read_to_string(page)?)?)?)
    };
    update().map_err(|error| format!("Cannot update {}: {error}", page.display()))
}
