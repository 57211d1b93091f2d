//! Puts fresh lines into the Markdown tables of a page.

use std::ops::Range;

/// Lines for the table with these headings. The first cell names the work, which may have several
/// lines in a row.
pub(crate) struct Sheet {
    headings: String,
    lines: Vec<String>,
}

impl Sheet {
    pub(crate) fn new<const N: usize>(columns: [(&str, usize); N], lines: &[[String; N]]) -> Self {
        Self {
            headings: format!("| {} |", columns.map(|(heading, _)| heading).join(" | ")),
            lines: lines.iter().map(|cells| format!("| {} |", cells.join(" | "))).collect(),
        }
    }

    /// Replaces the lines for the same work, in whichever table with these headings has it. New work goes into the
    /// last such table, at the end of its group.
    pub(crate) fn merge_into(&self, page: &str) -> Result<String, String> {
        let mut lines: Vec<_> = page.lines().collect();
        for fresh in self.lines.chunk_by(|a, b| work(a) == work(b)) {
            let name = work(&fresh[0]);
            let tables = (0..lines.len()).filter(|at| lines[*at] == self.headings).map(|at| {
                at + 2..at + lines[at..].iter().take_while(|line| line.starts_with('|')).count()
            });
            let has_it =
                |own: &Range<usize>| lines[own.clone()].iter().any(|line| work(line) == name);
            let place = tables
                .max_by_key(has_it)
                .ok_or_else(|| format!("no table starts {}", self.headings))?;
            let mut table = lines[place.clone()].to_vec();
            let old = table.iter().position(|line| work(line) == name);
            let last = table.iter().rposition(|line| group(work(line)) == group(name));
            let at = old.or(last.map(|last| last + 1)).unwrap_or(table.len());
            table.retain(|line| work(line) != name);
            table.splice(at..at, fresh.iter().map(String::as_str));
            lines.splice(place, table);
        }
        Ok(lines.join("\n") + "\n")
    }
}

fn work(line: &str) -> &str {
    line.split('|').nth(1).unwrap_or_default().trim()
}

fn group(work: &str) -> &str {
    work.split_once(':').map_or(work, |(group, _)| group)
}

#[cfg(test)]
mod tests {
    use super::Sheet;

    const HEAD: &str = "Text\n\n| Work | Ours |\n| --- | --- |\n";

    fn sheet(lines: &[[&str; 2]]) -> Sheet {
        let lines: Vec<_> = lines.iter().map(|cells| cells.map(str::to_owned)).collect();
        Sheet::new([("Work", 0), ("Ours", 0)], &lines)
    }

    #[test]
    fn measured_work_is_replaced_and_new_work_joins_its_group() {
        let page = format!("{HEAD}| a: x | 1 |\n| a: x | 2 |\n| b: x | 3 |\n\n| a: x | other |\n");
        let merged = sheet(&[["c: x", "4"], ["a: x", "5"], ["a: y", "6"]]).merge_into(&page);
        let table = "| a: x | 5 |\n| a: y | 6 |\n| b: x | 3 |\n| c: x | 4 |\n";
        assert_eq!(merged, Ok(format!("{HEAD}{table}\n| a: x | other |\n")));
    }

    #[test]
    fn work_stays_in_its_table_and_new_work_goes_into_the_last() {
        let page = format!("{HEAD}| a: x | 1 |\n{HEAD}| b: x | 2 |\n");
        let merged = sheet(&[["a: x", "3"], ["a: y", "4"]]).merge_into(&page);
        assert_eq!(merged, Ok(format!("{HEAD}| a: x | 3 |\n{HEAD}| b: x | 2 |\n| a: y | 4 |\n")));
    }

    #[test]
    fn a_page_without_the_table_is_an_error() {
        assert!(sheet(&[["a: x", "1"]]).merge_into("Text\n").is_err());
    }
}
