//! The pipeline, without a socket or a framework.

use std::any::Any;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::{Admission, Arrival, AtOnce, Denial, Grant};
use crate::algorithms::breaker::{BreakerState, Outcome};
use crate::backend::Backend;
use crate::config::Config;
use crate::gate::identity::{Identity, Peer, RequestView};
use crate::gate::rules::{Context, Hooks, IdentityPlans, Registry, Rules};
use crate::limit::Terms;
use crate::metrics::Labels;
use crate::values::refusal::Reason;
use crate::values::time::ManualClock;

/// A GET of this path, always from the same client.
struct Get(&'static str);

#[rustfmt::skip]
impl RequestView for Get {
    fn method(&self) -> &str { "GET" }
    fn authority(&self) -> Option<&str> { None }
    fn path(&self) -> &str { self.0 }
    fn query(&self) -> Option<&str> { None }
    fn peer(&self) -> Option<Peer> { Some(Peer::Ip([192, 0, 2, 1].into())) }
    fn headers<'a>(&'a self, _: &mut dyn FnMut(&'a str, &'a [u8])) {}
    fn identity(&self) -> Option<Identity> { None }
    fn extensions(&self, _: &mut dyn FnMut(&dyn Any)) {}
}

struct Rig {
    rules: Arc<Rules>,
    time: ManualClock,
    identity_plans: IdentityPlans,
}

impl Rig {
    fn new(file: &str) -> Self {
        let time = ManualClock::new();
        let context = Context::new(time.clock(), Hooks::default(), Labels::default());
        let settings = Config::from_toml(file).unwrap().file;
        let rules =
            Rules::compile(&settings, None, &Arc::new(context), &mut Registry::default(), 0);
        Self { rules: Arc::new(rules.unwrap()), time, identity_plans: IdentityPlans::default() }
    }

    async fn admit(
        &self,
        path: &'static str,
        is_degradable: bool,
    ) -> Result<Grant<'_>, Denial<'_>> {
        let (mut arrival, mut admission) =
            (Arrival::default(), Admission::new(&self.rules, &self.identity_plans));
        self.rules.router.find(|| ("GET", path), &mut arrival.matches);

        admission.resolve(
            &Get(path),
            &arrival,
            drop,
            self.rules.policy(&arrival.matches, &mut None),
            || is_degradable,
        )?;
        admission.admit().await
    }

    fn grant(&self, path: &'static str) -> Grant<'_> {
        self.admit(path, false)
            .now_or_never()
            .unwrap()
            .unwrap_or_else(|denial| panic!("{}", denial.refusal))
    }

    /// The reason, and whether the request was charged.
    fn denial(&self, path: &'static str, is_degradable: bool) -> (Reason, bool) {
        let denial = self.admit(path, is_degradable).now_or_never().unwrap().err().unwrap();
        (denial.refusal.reason(), denial.is_charged)
    }

    fn left(&self, limit: &str) -> u64 {
        let limit = self.rules.limit_named(limit).unwrap();
        let charge = limit
            .store
            .charge(std::net::IpAddr::from([192, 0, 2, 1]), Terms::new(limit.plans.base.tier, 1));
        charge.peek().now_or_never().unwrap().unwrap().remaining()
    }

    fn db(&self) -> Backend {
        Backend::of(self.rules.backend_named("db").unwrap().state.clone())
    }
}

#[test]
fn both_paths_charge_all_limits_or_none_and_describe_the_tightest() {
    let rig =
        Rig::new("limits = { a.rate = '9/day', b.rate = '2/day' }\nroutes.'*'.limits = ['a', 'b']");
    let at_once = || match rig.rules.admit_at_once(&Get("/"), &mut Arrival::default()) {
        AtOnce::Admitted(quota) => Ok(quota.unwrap().remaining),
        AtOnce::Denied(denial) => Err(denial.refusal.to_string()),
        AtOnce::Guarded => panic!("nothing makes it wait"),
    };
    assert_eq!(at_once(), Ok(1));
    assert_eq!(rig.grant("/").tightest.unwrap().decision.remaining(), 0);
    assert_eq!(at_once(), Err("rate_limited (b), retry in 43200s".to_owned()));
    assert_eq!((rig.denial("/", true), rig.left("a")), ((Reason::RateLimited, false), 7));
}

#[test]
fn a_dropped_grant_releases_its_slot_and_what_its_handler_never_used() {
    let rig = Rig::new(
        "limits = { plain.rate = '9/day', tokens = { rate = '9/day', metered = true } }
         backends.db.concurrency = 1
         routes.'*' = { limits = ['plain', { name = 'tokens', cost = 4 }], backend = 'db' }",
    );
    let grant = rig.grant("/");
    assert_eq!((rig.left("tokens"), rig.denial("/", false)), (5, (Reason::Overloaded, false)));
    drop(grant);
    assert_eq!((rig.left("plain"), rig.left("tokens"), rig.db().load().in_flight), (8, 9, 0));

    let mut settlement = rig.grant("/").settlement.unwrap();
    settlement.begin().unwrap().report(1);
    settlement.end();
    drop(settlement);
    assert_eq!(rig.left("tokens"), 8);
}

#[test]
fn under_an_open_breaker_only_a_request_with_a_degraded_answer_is_charged() {
    let rig = Rig::new(
        "limits = { plain.rate = '9/day', tokens = { rate = '9/day', metered = true } }
         backends.db.breaker = { min_calls = 1, probes = 1 }
         routes.'*' = { limits = ['plain', 'tokens'], backend = 'db' }",
    );
    rig.grant("/").call.unwrap().finish(Outcome::Failure);
    assert_eq!((rig.denial("/", false), rig.left("plain")), ((Reason::BreakerOpen, false), 8));
    assert_eq!(
        (rig.denial("/", true), rig.left("plain"), rig.left("tokens")),
        ((Reason::BreakerOpen, true), 7, 9)
    );

    rig.time.advance(Duration::from_secs(5));
    drop(rig.grant("/"));
    rig.grant("/").call.unwrap().finish(Outcome::Success);
    assert_eq!(
        rig.db().breaker_state(),
        BreakerState::Closed,
        "the dropped probe gave its place back"
    );
}

#[test]
fn a_request_waits_for_its_turn_and_gives_everything_back_if_it_leaves() {
    let rig = Rig::new(
        "limits = { a.rate = '9/day', paced = { algorithm = 'leaky_bucket', rate = '1/s', queue = 3 } }
         routes.'*'.limits = ['a', 'paced']",
    );
    drop(rig.grant("/"));
    assert!(rig.admit("/", false).now_or_never().is_none());
    assert_eq!((rig.left("a"), rig.left("paced")), (8, 3));

    let mut waiting = pin!(rig.admit("/", false));
    assert!(waiting.as_mut().now_or_never().is_none());
    rig.time.advance(Duration::from_secs(1));
    assert!(waiting.now_or_never().unwrap().is_ok());
    assert_eq!(rig.left("a"), 7);
}

#[test]
fn a_shadow_limit_counts_only_admitted_requests_and_refuses_none() {
    let rig = Rig::new(
        "limits = { real.rate = '3/day', trial = { rate = '1/day', shadow = true } }
         routes.'*'.limits = ['real', 'trial']",
    );
    assert_eq!([(); 3].map(|()| rig.grant("/").tightest.unwrap().decision.remaining()), [2, 1, 0]);
    assert_eq!(rig.denial("/", false).0, Reason::RateLimited);
    assert_eq!(rig.rules.limit_named("trial").unwrap().store.keys.state.refusals(), 2);
}
