//! The backend, and each way to protect it.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::http::{Response, StatusCode, Uri};
use limiter_tower::{Gate, GateLayer};
use tokio::sync::Semaphore;
use tower::limit::ConcurrencyLimit;
use tower::load_shed::LoadShed;
use tower::load_shed::error::Overloaded;
use tower::util::BoxCloneService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_resilience_adaptive::{AdaptiveService, Aimd, ConcurrencyAlgorithm, Gradient2, Vegas};

use super::{POOL, QUERY};

pub(super) const AUTO: &str = "ours, \"auto\"";

const FILE: &str = r#"
    backends.db = { concurrency = "auto" }
    routes."/browse" = { backend = "db" }
    routes."/pay" = { backend = "db", priority = "high" }
"#;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Verdict {
    Answered,
    Shed,
}

pub(super) type Protected = BoxCloneService<Request, Verdict, Infallible>;

pub(super) struct Contender {
    pub(super) name: &'static str,
    pub(super) service: Protected,
}

pub(super) fn all() -> [Contender; 6] {
    let valid = "the defaults are valid";
    let gate = Gate::from_toml(FILE).expect("a valid file");
    [
        ("no protection", unprotected()),
        ("tower, set to the pool's size", shedding(ConcurrencyLimit::new(backend(), POOL))),
        ("tower-resilience, AIMD", adaptive(Aimd::builder().build().expect(valid))),
        ("tower-resilience, Vegas", adaptive(Vegas::builder().build().expect(valid))),
        ("tower-resilience, Gradient2", adaptive(Gradient2::builder().build().expect(valid))),
        (AUTO, GateLayer::new(&gate).layer(backend()).map_response(verdict).boxed_clone()),
    ]
    .map(|(name, service)| Contender { name, service })
}

pub(super) fn unprotected() -> Protected {
    backend().map_response(verdict).boxed_clone()
}

pub(super) fn request(high: bool) -> Request {
    let mut request = Request::new(Body::empty());
    *request.uri_mut() = Uri::from_static(if high { "/pay" } else { "/browse" });
    request.extensions_mut().insert(ConnectInfo(SocketAddr::from(([192, 0, 2, 1], 40_000))));
    request
}

/// Queues for a connection of a new pool, first come first served, and sleeps on it.
fn backend() -> BoxCloneService<Request, Response<Body>, Infallible> {
    let pool = Arc::new(Semaphore::new(POOL));
    BoxCloneService::new(service_fn(move |_| {
        let pool = pool.clone();
        async move {
            let _connection = pool.acquire().await.expect("the pool is never closed");
            tokio::time::sleep(QUERY).await;
            Ok(Response::new(Body::empty()))
        }
    }))
}

fn adaptive(algorithm: impl ConcurrencyAlgorithm + 'static) -> Protected {
    shedding(AdaptiveService::new(backend(), Arc::new(algorithm)))
}

/// The peers' limits only make callers wait, so `LoadShed` turns that wait into a refusal.
fn shedding<S>(limited: S) -> Protected
where
    S: Service<Request, Response = Response<Body>, Error: Into<BoxError>, Future: Send>,
    S: Clone + Send + 'static,
{
    let judge = |result: Result<_, BoxError>| match result {
        Ok(response) => Ok(verdict(response)),
        Err(error) if error.is::<Overloaded>() => Ok(Verdict::Shed),
        Err(error) => Err(error),
    };
    LoadShed::new(limited)
        .map_result(judge)
        .map_err(|error| panic!("a peer failed: {error}"))
        .boxed_clone()
}

fn verdict<B>(response: Response<B>) -> Verdict {
    match response.status() {
        StatusCode::OK => Verdict::Answered,
        StatusCode::SERVICE_UNAVAILABLE => Verdict::Shed,
        status => panic!("a contender answered {status}"),
    }
}
