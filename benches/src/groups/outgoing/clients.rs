//! The contenders: reqwest behind each kind of retries, with three attempts and a backoff from 100 ms.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use limiter_tower::{BackendMiddleware, Gate};
use reqwest::{Method, Request, Response};
use reqwest_middleware::{ClientBuilder, Middleware};
use reqwest_retry::RetryTransientMiddleware;
use reqwest_retry::policies::ExponentialBackoff;
use tokio::time::{Sleep, sleep};
use tower::ServiceExt;
use tower::retry::budget::{Budget, TpsBudget};
use tower::retry::{Policy, Retry};

use crate::row::OURS;

const BACKOFF: Duration = Duration::from_millis(100);

#[derive(Clone, Copy)]
pub(super) enum Kind {
    Ours,
    ReqwestRetry,
    TowerBudget,
}

/// Gets a URL, and tells whether the answer was a 200.
pub(super) type Client = Arc<dyn Fn(&str) -> BoxFuture<'static, bool> + Send + Sync>;

impl Kind {
    pub(super) const ALL: [Self; 3] = [Self::Ours, Self::ReqwestRetry, Self::TowerBudget];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Ours => OURS,
            Self::ReqwestRetry => "reqwest-retry",
            Self::TowerBudget => "tower's retry with its budget",
        }
    }

    /// One replica's client. Only ours reads `rules`, which define the backend `vendor`.
    pub(super) fn client(self, rules: &str) -> Client {
        let plain = reqwest::Client::builder().no_proxy().build().expect("a client");
        match self {
            Self::Ours => {
                let gate = Gate::from_toml(rules).expect("a valid file");
                behind(plain, BackendMiddleware::new(&gate.backend("vendor").expect("a backend")))
            }
            Self::ReqwestRetry => {
                let policy = ExponentialBackoff::builder().retry_bounds(BACKOFF, 100 * BACKOFF);
                behind(
                    plain,
                    RetryTransientMiddleware::new_with_policy(policy.build_with_max_retries(2)),
                )
            }
            Self::TowerBudget => {
                let budget = Arc::new(TpsBudget::new(Duration::from_secs(10), 3, 0.1));
                let service = Retry::new(Budgeted { budget: budget.clone(), retries: 0 }, plain);
                Arc::new(move |url| {
                    budget.deposit();
                    let request = Request::new(Method::GET, url.parse().expect("a URL"));
                    service.clone().oneshot(request).then(is_good).boxed()
                })
            }
        }
    }
}

fn behind(plain: reqwest::Client, middleware: impl Middleware) -> Client {
    let client = ClientBuilder::new(plain).with(middleware).build();
    Arc::new(move |url| client.get(url).send().then(is_good).boxed())
}

async fn is_good<E>(result: Result<Response, E>) -> bool {
    result.is_ok_and(|response| response.status() == 200)
}

/// tower leaves the policy to its user.
#[derive(Clone)]
struct Budgeted {
    budget: Arc<TpsBudget>,
    retries: u32,
}

impl Policy<Request, Response, reqwest::Error> for Budgeted {
    type Future = Sleep;

    fn retry(&mut self, _: &mut Request, result: &mut reqwest::Result<Response>) -> Option<Sleep> {
        let has_failed = !result.as_ref().is_ok_and(|response| response.status() == 200);
        let backoff = (BACKOFF * (1 << self.retries)).mul_f64(fastrand::f64());
        self.retries += 1;
        (has_failed && self.retries < 3 && self.budget.withdraw()).then(|| sleep(backoff))
    }

    fn clone_request(&mut self, request: &Request) -> Option<Request> {
        request.try_clone()
    }
}
