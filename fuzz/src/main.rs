//! `scripts/fuzz` builds this program for libFuzzer. Built plainly, it runs one target on the files that it is
//! given, which is how a finding is looked into:
//!
//! ```sh
//! LIMITER_FUZZ_TARGET=file cargo run -p limiter-fuzz -- target/fuzz/file/crash-*
//! ```
#![cfg_attr(fuzzing, no_main)]

#[allow(dead_code, reason = "only the command line reports what was skipped")]
#[path = "../../limiter-cli/src/logs/mod.rs"]
mod logs;
mod operator;
mod support;
mod targets;

use std::sync::LazyLock;

use crate::support::Target;

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("LIMITER_FUZZ_TARGET").expect("LIMITER_FUZZ_TARGET is set");
    targets::ALL.iter().find(|target| target.name == name).expect("it names a target")
});

#[cfg(fuzzing)]
libfuzzer_sys::fuzz_target!(
    init: {
        for (number, seed) in TARGET.seeds.iter().enumerate() {
            std::fs::write(format!("corpus/seed-{number}"), seed).expect("the corpus is there");
        }
    },
    |input: &[u8]| (TARGET.check)(input)
);

#[cfg(not(fuzzing))]
fn main() -> std::io::Result<()> {
    let files = std::env::args().skip(1).map(std::fs::read).collect::<Result<Vec<_>, _>>()?;
    let inputs =
        TARGET.seeds.iter().map(|seed| seed.as_bytes()).chain(files.iter().map(Vec::as_slice));
    inputs.for_each(TARGET.check);
    Ok(())
}

#[test]
fn every_target_holds_for_its_seeds_and_each_cut_of_them() {
    for Target { seeds, check, .. } in &targets::ALL {
        for seed in seeds.iter().map(|seed| seed.as_bytes()) {
            (0..=seed.len()).rev().step_by(1 + seed.len() / 64).for_each(|end| check(&seed[..end]));
        }
    }
}
