//! Limits that count and report, and affect no response.

use limiter_testkit::eventually_async;
use limiter_tower::Gate;

use crate::harness::{PATIENCE, Rig, one_limit, until_left};

cases!(both_stores:
    it_sends_no_header_delay_or_refusal_and_counts_what_it_would_refuse,
    it_leaves_an_enforced_limit_as_it_was,
    it_is_metered_like_any_other,
    it_keeps_its_buckets_when_it_is_enforced,
);

async fn until_refused(gate: &Gate, name: &str, count: u64) {
    let shown = async || {
        let limits = gate.snapshot().limits;
        limits.iter().any(|limit| limit.name == name && limit.shadow && limit.refused == count)
    };
    eventually_async("the snapshot shows the refusals", PATIENCE, shown).await;
}

async fn it_sends_no_header_delay_or_refusal_and_counts_what_it_would_refuse(rig: &Rig) {
    for settings in ["burst = 2", "algorithm = 'leaky_bucket', queue = 1"] {
        let rules = one_limit(&format!("rate = '1/day', key = 'user', shadow = true, {settings}"));
        let (server, gate) = rig.serve_gate(&rules);
        for _ in 0..5 {
            let response = server.get("/").user(settings).await;
            assert_eq!((response.status, response.header("x-ratelimit-limit")), (200, None));
        }
        until_refused(&gate, "only", 3).await;
    }
}

async fn it_leaves_an_enforced_limit_as_it_was(rig: &Rig) {
    let (server, gate) = rig.serve_gate(
        "limits = { real.rate = '3/day', trial = { rate = '1/day', shadow = true } }
         routes.'*'.limits = ['trial', 'real']",
    );
    for left in [2, 1, 0] {
        assert_eq!(server.get("/").await.left_of(), (left, 3));
    }
    until_refused(&gate, "trial", 2).await;
    server.get("/").await.assert_limited_by("real");
}

async fn it_is_metered_like_any_other(rig: &Rig) {
    let rules = one_limit("rate = '10/day', key = 'user', shadow = true, metered = true");
    let (server, gate) = rig.serve_gate(&rules);
    assert_eq!(server.get("/").user("ann").used(7).status().await, 200);
    until_left(&gate, "ann", 3).await;
}

async fn it_keeps_its_buckets_when_it_is_enforced(rig: &Rig) {
    let rules = |shadow| one_limit(&format!("rate = '1/day', shadow = {shadow}"));
    let (server, gate) = rig.serve_gate(&rules(true));
    assert_eq!(server.get("/").times(2).await, [200, 200]);
    until_refused(&gate, "only", 1).await;
    gate.reload(rig.config(&rules(false))).unwrap();
    server.get("/").await.assert_limited_by("only");
}
