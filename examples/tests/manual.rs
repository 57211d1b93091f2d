//! The manual's TOML samples. Its Rust samples are doctests of this package.

use std::fs;
use std::path::Path;

use limiter_tower::{Config, Gate};

#[test]
fn every_toml_sample_is_valid() {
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
            if !sample.starts_with("[dependencies]") {
                Config::from_toml(sample)
                    .and_then(|config| Gate::builder().config(config).check())
                    .unwrap_or_else(|e| panic!("{}: {e}", page.display()));
                samples += 1;
            }
        }
    }
    assert!(samples >= 4, "found only {samples} samples");
}

#[test]
fn checking_a_file_does_not_connect_to_its_store() {
    let server = limiter_testkit::RedisServer::start();
    let store = |url| {
        format!(
            "store = {{ url = '{url}', prefix = 'shop' }}\nlimits.a.rate = '1/s'\nroutes.'*'.limits = 'a'"
        )
    };
    let [checked, built] = [(); 2].map(|()| limiter_testkit::FaultProxy::start(server.addr()));
    let config = Config::from_toml(&store(checked.url())).unwrap();
    assert!(Gate::builder().config(config).check().unwrap().contains("in Redis"));
    // A gate that is built later has had time to connect.
    let _gate = Gate::from_toml(&store(built.url())).unwrap();
    let patience = std::time::Duration::from_secs(10);
    limiter_testkit::eventually("a built gate connects", patience, || built.connections() > 0);
    assert_eq!(checked.connections(), 0);
}
