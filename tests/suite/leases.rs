//! Leases behind a gate.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use limiter_testkit::eventually_async;
use limiter_tower::Gate;

use crate::harness::{PATIENCE, Request, Rig, at_once, one_limit};

cases!(redis:
    a_lease_is_charged_what_was_used_and_gives_back_the_rest,
    a_request_that_another_limit_refuses_costs_the_lease_nothing,
    a_smaller_quota_applies_at_once_to_a_leased_key,
    a_leased_key_gets_its_headers_and_can_be_blocked,
    a_limit_may_opt_out,
);

const LARGE: &str = "rate = '1/h', burst = 500000, key = 'user'";
const BURST: u64 = 500_000;
const ROUND: usize = 16;

fn leases(gate: &Gate) -> usize {
    gate.snapshot().limits.iter().map(|limit| limit.leases).sum()
}

/// Repeats `request` until its key has had a lease for a round, and returns how often that was.
async fn make_busy(gate: &Gate, request: Request) -> u64 {
    let mut sent = 0;
    let is_leased = async || {
        let was_leased = leases(gate) > 0;
        assert_eq!(at_once(vec![request.clone(); ROUND]).await, [200; ROUND]);
        sent += ROUND as u64;
        was_leased
    };
    eventually_async("the key is leased", PATIENCE, is_leased).await;
    sent
}

/// Checks that the limit `only` comes to count what `spend` says that it has spent for a user. A lease that
/// a stall makes run out counts as spent, so this may take several users.
async fn assert_counts(gate: &Gate, spend: impl AsyncFn(&str) -> u64) {
    static USERS: AtomicU64 = AtomicU64::new(0);
    let is_exact = async || {
        let user = format!("user-{}", USERS.fetch_add(1, Relaxed));
        let spent = spend(&user).await;
        eventually_async("the lease is given back", PATIENCE, async || leases(gate) == 0).await;
        let counted = BURST - gate.limit("only").unwrap().peek(&*user).await.unwrap().remaining();
        println!("{counted} counted of {spent} spent");
        counted == spent
    };
    eventually_async("the count is exact", PATIENCE, is_exact).await;
}

async fn a_lease_is_charged_what_was_used_and_gives_back_the_rest(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&format!(
        "limits.only = {{ {LARGE}, metered = true }}
         routes.'*'.limits = [{{ name = 'only', cost = 5 }}]"
    ));
    for used in [2, 5, 90] {
        let request = |user: &str| server.get("/").user(user).used(used);
        assert_counts(&gate, async |user| used * make_busy(&gate, request(user)).await).await;
    }
}

async fn a_request_that_another_limit_refuses_costs_the_lease_nothing(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&format!(
        "limits.only = {{ {LARGE} }}
         limits.other = {{ rate = '3/day', key = 'user' }}
         routes.'*'.limits = ['only']
         routes.'/other'.limits = ['other']"
    ));
    assert_counts(&gate, async |user| {
        let sent = make_busy(&gate, server.get("/").user(user)).await;
        let statuses = at_once(vec![server.get("/other").user(user); ROUND]).await;
        assert_eq!(statuses.iter().filter(|status| **status == 200).count(), 3);
        sent + 3
    })
    .await;
}

async fn a_smaller_quota_applies_at_once_to_a_leased_key(rig: &Rig) {
    let rules = one_limit(&format!("{LARGE}, plans.trial = '5/day'"));
    let (server, gate) = rig.serve_gate(&rules);
    make_busy(&gate, server.get("/").user("ann")).await;
    assert_eq!(server.get("/").user("ann").plan("trial").status().await, 429);
    eventually_async("the lease is given back", PATIENCE, async || leases(&gate) == 0).await;

    make_busy(&gate, server.get("/").user("bob")).await;
    gate.reload(rig.config(&one_limit("rate = '5/day', key = 'user'"))).unwrap();
    assert_eq!(server.get("/").user("bob").status().await, 429);
}

async fn a_leased_key_gets_its_headers_and_can_be_blocked(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(&format!("{LARGE}, plans.barred = 'blocked'")));
    let sent = make_busy(&gate, server.get("/").user("ann")).await;
    let (left, of) = server.get("/").user("ann").await.left_of();
    assert!(left < BURST - sent && left > BURST * 8 / 10 && of == BURST, "{left} of {of}");
    assert_eq!(server.get("/").user("ann").plan("barred").status().await, 403);
    assert_eq!(gate.snapshot().limits[0].refused, 1);
}

async fn a_limit_may_opt_out(rig: &Rig) {
    let (server, gate) = rig.serve_gate(&one_limit(&format!("{LARGE}, lease = false")));
    assert_eq!(at_once(vec![server.get("/").user("ann"); 4 * ROUND]).await, [200; 4 * ROUND]);
    assert_eq!(leases(&gate), 0);
    assert_eq!(server.get("/").user("ann").await.left_of(), (BURST - 4 * ROUND as u64 - 1, BURST));
}
