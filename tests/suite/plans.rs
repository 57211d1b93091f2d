//! Quotas that follow the user's plan.

use crate::harness::{Rig, Server, one_limit};

cases!(both_stores:
    each_plan_has_its_quota_and_an_unknown_one_the_base,
    an_unlimited_plan_is_neither_charged_nor_told_a_quota,
    a_change_of_plan_keeps_what_was_spent,
    going_back_and_forth_creates_no_tokens,
);

fn serve(rig: &Rig) -> Server {
    rig.serve(&one_limit(
        "rate = '3/day', key = 'user', plans.pro.rate = '10/day', plans.internal = 'unlimited'",
    ))
}

async fn each_plan_has_its_quota_and_an_unknown_one_the_base(rig: &Rig) {
    let server = serve(rig);
    assert_eq!(server.get("/").user("ann").await.left_of(), (2, 3));
    assert_eq!(server.get("/").user("bob").plan("pro").await.left_of(), (9, 10));
    assert_eq!(server.get("/").user("cy").plan("gold").times(4).await, [200, 200, 200, 429]);
}

async fn an_unlimited_plan_is_neither_charged_nor_told_a_quota(rig: &Rig) {
    let server = serve(rig);
    let ann = server.get("/").user("ann");
    assert_eq!(ann.clone().await.left_of(), (2, 3));
    assert_eq!(ann.clone().plan("internal").times(12).await, [200; 12]);
    assert_eq!(ann.clone().plan("internal").await.header("x-ratelimit-limit"), None);
    assert_eq!(ann.await.left_of(), (1, 3));
}

async fn a_change_of_plan_keeps_what_was_spent(rig: &Rig) {
    let server = serve(rig);
    let (ann, bob) = (server.get("/").user("ann"), server.get("/").user("bob"));
    assert_eq!(ann.clone().times(4).await, [200, 200, 200, 429]);
    assert_eq!(ann.plan("pro").await.left_of(), (6, 10));
    assert_eq!(bob.clone().plan("pro").times(2).await, [200, 200]);
    assert_eq!(bob.times(2).await, [200, 429]);
}

async fn going_back_and_forth_creates_no_tokens(rig: &Rig) {
    let server = serve(rig);
    let ann = server.get("/").user("ann");
    assert_eq!(ann.clone().times(3).await, [200; 3]);
    for left in (0..7).rev() {
        assert_eq!(ann.clone().plan("pro").await.left_of(), (left, 10));
        ann.clone().await.assert_limited_by("only");
    }
    ann.plan("pro").await.assert_limited_by("only");
}
