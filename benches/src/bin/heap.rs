//! Measures the memory group for the benchmark. It is a process of its own because a counting
//! allocator would slow every contender that allocates in the timed rows.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn main() {
    let row = std::env::args().nth(1).expect("the name of a row of the memory group");
    limiter_benches::print_heap_scores(&row);
}
