//! The stored format, which other processes and other releases read.

use limiter_core::Filter;
use limiter_testkit::RedisServer;

use crate::support::{absent, add_all, connect, rules_out_strangers, shared};

/// The expected values were worked out from the manual, without this crate.
#[tokio::test]
async fn rebuilds_and_adds_write_the_documented_bytes() {
    const BLOOM: &str = "shop:v1:filter:b:{2e16e2c15209ee97fe307f8862eb2c63}";
    const CUCKOO: &str = "shop:v1:filter:c:{14dbb6d63ab7d5a28961fa6037cba5fe}";
    let mut bloom = vec![0u8; 16];
    for bit in [3, 25, 52, 62, 83, 117] {
        bloom[bit / 8] |= 0x80 >> (bit % 8);
    }
    let mut cuckoo = vec![0u8; 19 * 24];
    cuckoo[5 * 24..][..6].copy_from_slice(&[190, 57, 234, 100, 226, 219]);

    for listed in [&["ann"][..], &[]] {
        let server = RedisServer::start();
        for filter in shared(&connect(server.url()), 10) {
            filter.rebuild(listed).await.unwrap();
            if listed.is_empty() {
                filter.add("ann").await.unwrap();
            }
        }
        for (key, label, bytes) in
            [(BLOOM, "bloom:16:7", &bloom), (CUCKOO, "cuckoo:456:2", &cuckoo)]
        {
            assert_eq!(server.query::<String>(&format!("HGET {key}:state table")), label);
            assert_eq!(&server.query::<Vec<u8>>(&format!("GET {key}:table")), bytes);
        }
    }
}

#[tokio::test]
async fn replicas_with_other_settings_share_the_ids() {
    let server = RedisServer::start();
    let mut others = shared(&connect(server.url()), 50_000);
    others.reverse();
    let redis = connect(server.url());
    let filters = [
        Filter::shared_bloom(&redis, "c", 2_000, 0.001),
        Filter::shared_cuckoo(&redis, "b", 2_000, 0.1),
    ];
    for (one, other) in filters.map(Result::unwrap).iter().zip(&others) {
        one.rebuild(0..1_000).await.unwrap();
        add_all(other, 1_000..2_000).await;
        for filter in [one, other] {
            assert_eq!(absent(filter, 0..2_000).await, 0);
            assert!(rules_out_strangers(filter).await);
        }
    }
}

#[test]
fn names_and_sizes_that_redis_cannot_hold_are_refused() {
    let server = RedisServer::start();
    let redis = connect(server.url());
    assert_eq!(Filter::shared_bloom(&redis, "a{b}", 10, 0.01).unwrap_err().field(), "name");
    assert_eq!(
        Filter::shared_cuckoo(&redis, "a", 100_000_000, 0.01).unwrap_err().field(),
        "capacity"
    );
}
