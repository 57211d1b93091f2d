//! The results as a Markdown table, printed row by row as they come.

use std::collections::BTreeMap;
use std::iter;

use crate::page::Sheet;
use crate::row::{Mean, Outcome, Row, Score, Target, Unit};

const COLUMNS: [(&str, usize); 7] = [
    ("Work", 52),
    ("Ours", 9),
    ("Best peer", 38),
    ("Ratio", 7),
    ("Target", 8),
    ("Met", 3),
    ("Next", 29),
];

const REDIS_COLUMNS: [(&str, usize); 5] = [
    ("Work", 52),
    ("Contender", 27),
    ("Thousands a second", 18),
    ("Redis CPU each", 14),
    ("Reach Redis", 11),
];

const MEAN_COLUMNS: [(&str, usize); 3] = [("Rows", 24), ("Against", 20), ("Geometric mean", 14)];

pub(crate) struct Table {
    lines: Vec<[String; COLUMNS.len()]>,
    /// For each mean, its rows' ratios to each peer.
    ratios: BTreeMap<Mean, BTreeMap<String, Vec<f64>>>,
    /// The lines of a second table, which follows the first.
    redis: Vec<[String; REDIS_COLUMNS.len()]>,
}

impl Table {
    pub(crate) fn start() -> Self {
        print_headings(COLUMNS);
        Self { lines: Vec::new(), ratios: BTreeMap::new(), redis: Vec::new() }
    }

    pub(crate) fn print(&mut self, row: &Row, outcome: &Outcome) {
        let Outcome { ours: Score { value: ours, .. }, peers } = outcome;
        let best = peers.first();
        let named = |peer: &Score| format!("{}: {}", peer.name, amount(peer.value, row.unit));
        let (target, met) = match row.target {
            Target::None => (String::new(), None),
            Target::Ratio(ratio) => (
                format!("{}×", (ratio * 100.0).round() / 100.0),
                best.map(|best| ours * ratio <= best.value),
            ),
            Target::AtMost(most) => (format!("≤ {}", amount(most, row.unit)), Some(*ours <= most)),
        };
        let line = [
            row.name.clone(),
            amount(*ours, row.unit),
            best.map(named).unwrap_or_default(),
            best.and_then(|best| outcome.ratio(best)).map(times).unwrap_or_default(),
            target,
            met.map_or("", |met| if met { "yes" } else { "no" }).to_owned(),
            peers.get(1).map(named).unwrap_or_default(),
        ];
        print_line(COLUMNS, &line);
        self.lines.push(line);
        let scores = iter::once(&outcome.ours).chain(peers);
        self.redis.extend(scores.filter_map(|score| redis_line(row, score)));
        if let (Some(mean), Some(best)) = (row.mean, best) {
            let ratios = self.ratios.entry(mean).or_default();
            let by_name = peers.iter().map(|peer| (peer.name.as_str(), peer));
            for (name, peer) in iter::once(("each row's best peer", best)).chain(by_name) {
                ratios.entry(name.to_owned()).or_default().extend(outcome.ratio(peer));
            }
        }
    }

    /// A mean is left out if one of its rows was `skipped`.
    pub(crate) fn finish(mut self, skipped: &[Row]) -> [Sheet; 3] {
        self.ratios.retain(|mean, _| skipped.iter().all(|row| row.mean != Some(*mean)));
        let mut means = Vec::new();
        for (Mean(rows), peers) in self.ratios {
            for (peer, ratios) in peers {
                let logarithms: f64 = ratios.iter().copied().map(f64::ln).sum();
                let mean = times((logarithms / ratios.len() as f64).exp());
                means.push([rows.to_owned(), peer, mean]);
            }
        }
        [
            Sheet::new(COLUMNS, &self.lines),
            print_sheet(MEAN_COLUMNS, &means),
            print_sheet(REDIS_COLUMNS, &self.redis),
        ]
    }
}

fn redis_line(row: &Row, score: &Score) -> Option<[String; REDIS_COLUMNS.len()]> {
    let cost = score.redis?;
    Some([
        row.name.clone(),
        score.name.clone(),
        format!("{:.0}", 1e6 / score.value),
        format!("{:.2} µs", cost.cpu / 1000.0),
        format!("{:.3}%", cost.reached * 100.0),
    ])
}

pub(crate) fn print_sheet<const N: usize>(
    columns: [(&str, usize); N],
    lines: &[[String; N]],
) -> Sheet {
    if !lines.is_empty() {
        println!();
        print_headings(columns);
        lines.iter().for_each(|line| print_line(columns, line));
    }
    Sheet::new(columns, lines)
}

pub(crate) fn print_headings<const N: usize>(columns: [(&str, usize); N]) {
    print_line(columns, &columns.map(|(heading, _)| heading.to_owned()));
    print_line(columns, &columns.map(|(_, width)| "-".repeat(width)));
}

pub(crate) fn print_line<const N: usize>(columns: [(&str, usize); N], cells: &[String; N]) {
    let padded = cells.iter().zip(columns).map(|(cell, (_, width))| format!("{cell:width$}"));
    println!("| {} |", padded.collect::<Vec<_>>().join(" | "));
}

fn amount(value: f64, unit: Unit) -> String {
    match unit {
        Unit::Nanoseconds if value >= 1e6 => format!("{:.1} ms", value / 1e6),
        Unit::Nanoseconds if value >= 10_000.0 => format!("{:.1} µs", value / 1000.0),
        Unit::Nanoseconds => format!("{value:.1} ns"),
        Unit::Bytes => format!("{value:.1} B"),
        Unit::Allocations => format!("{value:.2}"),
        Unit::Requests => format!("{value:.0}"),
    }
}

pub(crate) fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub(crate) fn times(ratio: f64) -> String {
    format!("{ratio:.2}×")
}
