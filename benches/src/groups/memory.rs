//! Heap use, counted exactly by the allocator of the `heap` program.

use std::path::Path;
use std::process::{Command, Stdio};

use stats_alloc::{INSTRUMENTED_SYSTEM, Region};

use super::keyed::{self, Check, Key};
use super::{Load, tower};
use crate::keys;
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing::{BATCH, Batch};

struct HeapRow {
    name: &'static str,
    unit: Unit,
    at_most: f64,
    measure: fn() -> Vec<Score>,
}

const ROWS: [HeapRow; 3] = [
    HeapRow {
        name: "memory: per key, 1,000,000 addresses",
        unit: Unit::Bytes,
        at_most: 55.0,
        measure: || bytes_per_key(&keys::addresses(1_000_000)),
    },
    HeapRow {
        name: "memory: per key, 1,000,000 keys of 32 bytes",
        unit: Unit::Bytes,
        at_most: 55.0,
        measure: || bytes_per_key(&keys::texts(1_000_000, 32)),
    },
    HeapRow {
        name: "memory: allocations added by tower layer, no headers",
        unit: Unit::Allocations,
        at_most: 0.0,
        measure: tower::allocations_added,
    },
];

pub(super) fn rows(heap: &Path) -> Vec<Row> {
    let row = |row: HeapRow| {
        let heap = heap.to_owned();
        Row::new(row.name, row.unit, Target::AtMost(row.at_most), move || {
            read_heap_scores(&heap, row.name)
        })
    };
    ROWS.map(row).into()
}

/// Measures the row of the memory group named `row` and prints a line for each contender: its
/// score, then its name.
///
/// The process's global allocator must be [`INSTRUMENTED_SYSTEM`].
pub fn print_heap_scores(row: &str) {
    let row = ROWS.iter().find(|known| known.name == row).expect("a row of the memory group");
    for Score { name, value, .. } in (row.measure)() {
        println!("{value} {name}");
    }
}

fn read_heap_scores(heap: &Path, row: &str) -> Vec<Score> {
    let output = Command::new(heap)
        .arg(row)
        .stderr(Stdio::inherit())
        .output()
        .expect("the heap program runs");
    assert!(output.status.success(), "the heap program failed");
    let score = |line: &str| {
        let (value, name) = line.split_once(' ')?;
        Some(Score::new(name, value.parse().ok()?))
    };
    String::from_utf8_lossy(&output.stdout)
        .lines()
        .map(|line| score(line).expect("a score and a name"))
        .collect()
}

fn bytes_per_key<K: Key>(keys: &[K]) -> Vec<Score> {
    vec![
        held(OURS, keys, || keyed::ours(Load::ADMIT)),
        held("governor", keys, || keyed::governor(Load::ADMIT)),
    ]
}

fn held<K, C: Check<K>>(name: &str, keys: &[K], limiter: impl FnOnce() -> C) -> Score {
    let region = Region::new(&INSTRUMENTED_SYSTEM);
    let limiter = limiter();
    keyed::fill(keys, &limiter);
    let change = region.change();
    Score::new(name, (change.bytes_allocated - change.bytes_deallocated) as f64 / keys.len() as f64)
}

/// How often one operation of `batch` calls the allocator.
pub(super) fn allocations(mut batch: impl Batch) -> f64 {
    let region = Region::new(&INSTRUMENTED_SYSTEM);
    assert_eq!(batch(), BATCH, "wrong verdicts");
    let change = region.change();
    (change.allocations + change.reallocations) as f64 / BATCH as f64
}
