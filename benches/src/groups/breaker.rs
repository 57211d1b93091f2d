//! A call through a closed circuit breaker to a future that succeeds at once.

use std::future::{Ready, ready};
use std::hint::black_box;
use std::io;
use std::time::Duration;

use failsafe::futures::CircuitBreaker as _;
use failsafe::{backoff, failure_policy};
use limiter_core::{Backend, BackendConfig};
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_resilience_circuitbreaker::CircuitBreakerLayer;

use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing::{self, Contender};

pub(super) fn rows() -> Vec<Row> {
    vec![
        Row::new("breaker: a call while closed", Unit::Nanoseconds, Target::Ratio(2.0), || {
            measure(1)
        }),
        Row::new(
            "breaker: a call while closed, 2 threads",
            Unit::Nanoseconds,
            Target::Ratio(4.0),
            || measure(2),
        ),
    ]
}

fn measure(threads: usize) -> Vec<Score> {
    let ours = Backend::new("db", BackendConfig::new()).expect("the defaults are valid");

    // Our default rule. failsafe's own default keeps a second one beside it, which is more work.
    let open_for = backoff::constant(Duration::from_secs(5));
    let policy =
        failure_policy::success_rate_over_time_window(0.5, 20, Duration::from_secs(10), open_for);
    let failsafe = failsafe::Config::new().failure_policy(policy).build();

    let layer = CircuitBreakerLayer::builder().build().expect("the defaults are valid");
    let mut resilience = layer.layer(service_fn(|()| query()));

    timing::whole(vec![
        contender(OURS, threads, async move || ours.call(query()).await.is_ok()),
        contender("failsafe", threads, async move || failsafe.call(query()).await.is_ok()),
        contender("tower-resilience", threads, async move || match resilience.ready().await {
            Ok(service) => service.call(()).await.is_ok(),
            Err(_) => false,
        }),
    ])
}

fn query() -> Ready<io::Result<u32>> {
    ready(black_box(Ok(1)))
}

/// Clones of `call` share one breaker.
fn contender(
    name: &'static str,
    threads: usize,
    call: impl AsyncFnMut() -> bool + Clone + Send + 'static,
) -> Contender {
    Contender::awaiting(name, std::iter::repeat_n(call, threads))
}
