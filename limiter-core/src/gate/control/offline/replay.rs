//! Runs logged requests through the gate's own pipeline, on their own times.

use std::fmt;
use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use futures_util::future::LocalBoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use tokio::runtime::{Builder, Runtime};

use super::compile::compile;
use super::logged::LoggedRequest;
use super::need::Needs;
use super::report::{LimitReport, Refusals, ReplayReport};
use crate::config::Config;
use crate::gate::admit::{Admission, Arrival, AtOnce};
use crate::gate::identity::RequestHead;
use crate::gate::rules::{IdentityPlans, LimitRule, Rules};
use crate::values::error::ConfigError;
use crate::values::refusal::Refusal;
use crate::values::time::{ManualClock, nanos};

/// A gate in memory whose clock follows a log. Its backends are left out, as a log does not tell their load, and
/// each request is answered at once with its logged status.
pub struct Replay {
    rules: Arc<Rules>,
    time: ManualClock,
    /// The time of the latest request, since 1970.
    now: Duration,
    /// The requests that wait for a leaky bucket.
    waiting: FuturesUnordered<LocalBoxFuture<'static, (Sender, Verdict)>>,
    /// Tokio's timers can be created only inside a runtime. This one is entered for that, and never runs.
    runtime: Runtime,
    requests: u64,
    denied: u64,
    /// In the order of the rules' limits.
    refusals: Vec<Refusals>,
    /// In the same order; `None` for a limit on requests in flight.
    needs: Vec<Option<Needs>>,
}

/// For a request that passes, the indexes of the shadow limits that would have refused it.
type Verdict = Result<Vec<usize>, Refusal>;

/// Who has sent a request that may yet be refused.
struct Sender {
    address: Option<IpAddr>,
    user: Option<String>,
}

impl Replay {
    /// A replay that has had no request yet.
    ///
    /// # Errors
    ///
    /// For the first mistake in `config`, with its place and its fix.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        let time = ManualClock::starting_at(SystemTime::UNIX_EPOCH);
        let rules = compile(config, time.clock(), |settings| {
            settings.store = None;
            for (_, route) in &mut settings.routes {
                (route.backend, route.degraded) = (None, None);
                (route.fallback, route.stale) = (None, None);
            }
            settings.backends.clear();
            settings.headers = Some(Vec::new());
        })?;
        Ok(Self {
            refusals: rules.limits.iter().map(|_| Refusals::default()).collect(),
            needs: rules
                .limits
                .iter()
                .map(|limit| Needs::of(limit.plans.base.tier.quota))
                .collect(),
            runtime: Builder::new_current_thread()
                .enable_time()
                .build()
                .map_err(|error| ConfigError::new("", error))?,
            rules,
            time,
            now: Duration::ZERO,
            waiting: FuturesUnordered::new(),
            requests: 0,
            denied: 0,
        })
    }

    /// Decides `request`. One that is older than the last counts as coming with that.
    pub fn run(&mut self, request: &LoggedRequest<'_>) {
        let time = request.time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        if time > self.now {
            self.time.advance(time - std::mem::replace(&mut self.now, time));
            self.wake_waiters();
        }
        self.requests += 1;
        let (rules, mut arrival) = (self.rules.clone(), Arrival::default());
        let at_once = rules.admit_at_once(request, &mut arrival);
        let address = rules
            .caller(request, &arrival)
            .address()
            .ok()
            .map(|own| rules.clients.client(own).into());
        self.charge_needs(request, &arrival);
        match at_once {
            AtOnce::Admitted(_) => {}
            AtOnce::Denied(denial) => self.count(&denial.refusal, address, request.user),
            AtOnce::Guarded => self.run_guarded(request, arrival, address),
        }
    }

    fn run_guarded(
        &mut self,
        request: &LoggedRequest<'_>,
        arrival: Arrival,
        address: Option<IpAddr>,
    ) {
        let mut verdict =
            decide(self.rules.clone(), RequestHead::of(request), arrival, request.status)
                .boxed_local();
        let polled = {
            let _inside = self.runtime.enter();
            verdict.poll_unpin(&mut Context::from_waker(Waker::noop()))
        };
        match polled {
            Poll::Ready(verdict) => self.count_verdict(verdict, address, request.user),
            Poll::Pending => {
                let sender = Sender { address, user: request.user.map(str::to_owned) };
                self.waiting.push(verdict.map(|verdict| (sender, verdict)).boxed_local());
                self.wake_waiters();
            }
        }
    }

    fn wake_waiters(&mut self) {
        while !self.waiting.is_empty() {
            let next = {
                let _inside = self.runtime.enter();
                self.waiting.next().now_or_never().flatten()
            };
            let Some((Sender { address, user }, verdict)) = next else { return };
            self.count_verdict(verdict, address, user.as_deref());
        }
    }

    fn count_verdict(&mut self, verdict: Verdict, address: Option<IpAddr>, user: Option<&str>) {
        match verdict {
            Ok(shadows) => shadows.into_iter().for_each(|at| self.count_by(at, address, user)),
            Err(refusal) => self.count(&refusal, address, user),
        }
    }

    fn charge_needs(&mut self, request: &LoggedRequest<'_>, arrival: &Arrival) {
        let (rules, mut merged, now) = (&self.rules, None, nanos(self.now));
        let caller = rules.caller(request, arrival);
        for cost in &rules.policy(&arrival.matches, &mut merged).costs {
            let limit = &rules.limits[cost.limit as usize];
            let is_charged = limit.charge_on.as_ref().is_none_or(|on| on.contains(request.status));
            if let Some(needs) = self.needs[cost.limit as usize].as_mut().filter(|_| is_charged) {
                drop(rules.resolve(&caller, cost, None, |claim, key| {
                    if std::ptr::eq(claim.plan, &limit.plans.base) {
                        needs.charge(limit.store.digest(key), claim.cost, now);
                    }
                }));
            }
        }
    }

    fn count(&mut self, refusal: &Refusal, address: Option<IpAddr>, user: Option<&str>) {
        match self.rules.limits.iter().position(|limit| refusal.name() == Some(limit.name())) {
            Some(at) => self.count_by(at, address, user),
            None => self.denied += 1,
        }
    }

    fn count_by(&mut self, at: usize, address: Option<IpAddr>, user: Option<&str>) {
        let (limit, prefix) = (&self.rules.limits[at], self.rules.clients.ipv6_prefix());
        match (user.filter(|_| limit.is_keyed_by_user), address) {
            (Some(user), _) => {
                self.refusals[at].count(limit.store.digest(user), || format!("user:{user}"))
            }
            (None, Some(IpAddr::V6(v6))) => {
                self.refusals[at].count(limit.store.digest(v6), || format!("{v6}/{prefix}"))
            }
            (None, Some(v4)) => self.refusals[at].count(limit.store.digest(v4), || v4.to_string()),
            (None, None) => self.refusals[at].total += 1,
        }
    }

    /// Requests that are still waiting count as admitted, as nobody comes to take their places.
    pub fn finish(self) -> ReplayReport {
        let of_limit =
            |((limit, refusals), needs): ((&Arc<LimitRule>, Refusals), Option<Needs>)| {
                LimitReport {
                    name: limit.name().to_string(),
                    quota: limit.plans.base.tier.quota.to_string(),
                    shadow: limit.shadow,
                    refused: refusals.total,
                    keys: needs.as_ref().map(Needs::keys),
                    clients: refusals.heaviest(),
                    smallest_quota: needs.and_then(|needs| needs.advice()),
                    note: note(limit),
                }
            };
        let limits = Vec::from_iter(
            self.rules.limits.iter().zip(self.refusals).zip(self.needs).map(of_limit),
        );
        let refused = self.denied
            + limits.iter().filter(|own| !own.shadow).map(|own| own.refused).sum::<u64>();
        ReplayReport { requests: self.requests, refused, denied: self.denied, limits }
    }
}

/// The guarded path, with a handler that answers `status` at once.
async fn decide(rules: Arc<Rules>, head: RequestHead, arrival: Arrival, status: u16) -> Verdict {
    let (identity_plans, mut merged) = (IdentityPlans::default(), None);
    let (mut admission, policy) =
        (Admission::new(&rules, &identity_plans), rules.policy(&arrival.matches, &mut merged));
    admission.resolve(&head, &arrival, |_| {}, policy, || false)?;
    // A shadow's refusal shows only in its limit's count, which rises in the poll that ends the admission.
    let shadows =
        policy.costs.iter().map(|cost| cost.limit as usize).filter(|at| rules.limits[*at].shadow);
    let refusals = |at: usize| rules.limits[at].store.keys.state.refusals();
    let (mut admit, mut before) = (pin!(admission.admit()), Vec::new());
    let admitted = poll_fn(|cx| {
        before = shadows.clone().map(|at| (at, refusals(at))).collect();
        admit.as_mut().poll(cx)
    });
    let mut grant = admitted.await.map_err(|denial| denial.refusal)?;
    grant.settlement.iter_mut().for_each(|settlement| _ = settlement.begin());
    grant.answered(status);
    Ok(before.into_iter().filter(|(at, count)| refusals(*at) > *count).map(|(at, _)| at).collect())
}

fn note(limit: &LimitRule) -> Option<String> {
    let unlogged =
        limit.key.iter().map(|source| &source.part).find(|part| !LoggedRequest::can_have(part));
    Some(match unlogged {
        Some(part) if part.is_in_body() => format!("not replayed, as logs do not have {part}"),
        Some(part) => format!("counted by address, as logs do not have {part}"),
        None if limit.has_places() => "not replayed, as each request is answered at once".into(),
        None if limit.metered => {
            "charged each route's estimate, as logs do not have the real costs".into()
        }
        None if limit.plans.has_plans() => {
            "everyone had the base quota, as logs do not have plans".into()
        }
        None => return None,
    })
}

impl fmt::Debug for Replay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Replay").field("requests", &self.requests).finish_non_exhaustive()
    }
}
