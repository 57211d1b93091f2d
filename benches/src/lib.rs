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
pub use groups::staying_up::serve;

use groups::{overload, staying_up, wrk};
use page::Sheet;
use table::Table;

/// What to measure, and where the results go.
#[derive(Debug)]
pub struct Options<'a> {
    /// A row is measured if its name contains one of these, or if there are none.
    pub filters: &'a [String],
    /// Leaves the peers out of the `staying up` group.
    pub only_ours: bool,
    /// The path of this package's `heap` program.
    pub heap: &'a Path,
    /// The path of this package's `server` program.
    pub server: &'a Path,
    /// The results replace the same rows in this page's tables, and the picture beside it.
    pub page: Option<&'a Path>,
}

/// Measures and prints the rows that `options` selects.
///
/// A missed target is reported, not an error; a wrong verdict panics.
pub fn compare(options: &Options) -> Result<(), Box<dyn Error>> {
    let Options { filters, only_ours, heap, server, page } = *options;
    if only_ours && page.is_some() {
        return Err("--write would drop the peers' rows that --ours skips. Pass only one.".into());
    }
    // A filter may spell "×" as "x", which is easier to type.
    let contains =
        |name: &str, filter: &str| name.replace('×', "x").contains(&filter.replace('×', "x"));
    let wanted =
        |name: &str| filters.is_empty() || filters.iter().any(|filter| contains(name, filter));
    let (rows, skipped): (Vec<_>, Vec<_>) =
        groups::all(heap).into_iter().partition(|row| wanted(&row.name));
    let (scenarios, skipped_scenarios): (Vec<_>, Vec<_>) =
        staying_up::scenarios().into_iter().partition(|scenario| wanted(&scenario.name));
    if rows.is_empty() && scenarios.is_empty() && !wanted(overload::NAME) {
        let names: Vec<_> = (skipped.iter().map(|row| &*row.name))
            .chain([overload::NAME])
            .chain(skipped_scenarios.iter().map(|scenario| &*scenario.name))
            .collect();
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
    if !scenarios.is_empty() {
        let results = staying_up::print(&scenarios, server, only_ours)?;
        publish(&results.sheet)?;
        if let (Some(page), Some(picture)) = (page, results.picture) {
            fs::write(page.with_file_name(staying_up::PICTURE), picture)?;
        }
    }
    Ok(())
}

fn write(sheet: &Sheet, page: &Path) -> Result<(), String> {
    let update = || -> Result<(), Box<dyn Error>> {
        Ok(fs::write(page, sheet.merge_into(&fs::read_to_string(page)?)?)?)
    };
    update().map_err(|error| format!("Cannot update {}: {error}", page.display()))
}
