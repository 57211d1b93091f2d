//! The manual's TOML samples. Its Rust samples are doctests of this package.

use std::fs;
use std::path::Path;

use limiter_tower::Gate;

#[test]
fn every_toml_sample_builds_a_gate() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let mut samples = 0;
    for page in pages.chain([root.join("README.md")]) {
        if page.extension().is_none_or(|extension| extension != "md") {
            continue;
        }
        let text = fs::read_to_string(&page).unwrap();
        for block in text.split("```toml\n").skip(1) {
            let (sample, _) = block.split_once("```").unwrap();
            // A store is pointed at a closed port, so that no Redis on this machine is touched.
            let sample = sample.replace(":6379", ":1");
            if !sample.starts_with("[dependencies]") {
                Gate::from_toml(&sample).unwrap_or_else(|e| panic!("{}: {e}", page.display()));
                samples += 1;
            }
        }
    }
    assert!(samples >= 4, "found only {samples} samples");
}
