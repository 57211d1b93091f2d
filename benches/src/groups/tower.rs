//! A tower layer around a service that answers at once.

use std::convert::Infallible;
use std::future::ready;
use std::hint::black_box;
use std::net::{IpAddr, SocketAddr};

use axum::Router;
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, HeaderName, HeaderValue, Response, Uri};
use axum::routing::get;
use governor::middleware::{NoOpMiddleware, StateInformationMiddleware};
use limiter_tower::GateLayer;
use tower::{Layer, Service, ServiceExt, service_fn};
use tower_governor::governor::GovernorConfigBuilder;
use tower_governor::key_extractor::PeerIpKeyExtractor;
use tower_rate_tier::{RateTier, TierIdentity, TierLimitLayer};

use super::http::{self, Headers, Server};
use super::{Load, memory};
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing::{self, Batch, Contender};

/// tower-rate-tier cannot see the peer address, so every request also names its client in a header.
pub(super) const CLIENT: HeaderName = HeaderName::from_static("x-client");

pub(super) fn rows() -> Vec<Row> {
    let row = |name, target, measure: fn() -> Vec<Score>| {
        Row::new(name, Unit::Nanoseconds, target, measure)
    };
    vec![
        row("tower: time added, quota headers", Target::Ratio(2.0), || {
            timing::added(bare(handler()), with_headers(Load::ADMIT, handler))
        }),
        row("tower: time added, a content type, burst 10,000", Target::None, || {
            timing::added(bare(typed_handler()), with_headers(Load::EVERYDAY, typed_handler))
        }),
        row("tower: time added, no headers", Target::Ratio(1.0), without_headers),
        row("tower: a whole refusal", Target::Ratio(3.0), || {
            timing::whole(with_headers(Load::REFUSE, handler))
        }),
        row("tower: time added in an axum router, quota headers", Target::None, in_router),
    ]
}

fn with_headers<H: Handler>(load: Load, handler: fn() -> H) -> Vec<Contender> {
    vec![
        quoted(OURS, load, ours(load, Headers::Quota).layer(handler())),
        quoted("tower_governor", load, tower_governor_with_headers(load).layer(handler())),
        quoted("tower-rate-tier", load, tower_rate_tier(load).layer(handler())),
        quoted("axum-governor", load, axum_governor(load).layer(handler())),
    ]
}

/// A router clones its layers for every request, which a bare service does not show.
fn in_router() -> Vec<Score> {
    let (load, router) = (Load::ADMIT, || Router::new().route("/products", get(async || ())));
    let contenders = vec![
        quoted(OURS, load, router().layer(ours(load, Headers::Quota)).with_state(())),
        quoted(
            "tower_governor",
            load,
            router().layer(tower_governor_with_headers(load)).with_state(()),
        ),
        quoted("tower-rate-tier", load, router().layer(tower_rate_tier(load)).with_state(())),
        quoted("axum-governor", load, router().layer(axum_governor(load)).with_state(())),
    ];
    timing::added(bare(router().with_state(())), contenders)
}

/// The other peers cannot turn their headers off.
fn without_headers() -> Vec<Score> {
    let contenders = vec![
        Contender::new(OURS, ours_unquoted()),
        Contender::new("tower_governor", tower_governor_unquoted()),
    ];
    timing::added(bare(handler()), contenders)
}

pub(super) fn allocations_added() -> Vec<Score> {
    let bare = memory::allocations(unquoted(handler()));
    let score = |name: &str, allocations: f64| Score::new(name, allocations - bare);
    vec![
        score(OURS, memory::allocations(ours_unquoted())),
        score("tower_governor", memory::allocations(tower_governor_unquoted())),
    ]
}

pub(super) fn ours(load: Load, headers: Headers) -> GateLayer {
    GateLayer::new(&http::gate(load, headers))
}

fn ours_unquoted() -> impl Batch {
    unquoted(ours(Load::ADMIT, Headers::None).layer(handler()))
}

pub(super) type TowerGovernor<M> = tower_governor::GovernorLayer<PeerIpKeyExtractor, M, Body>;

pub(super) fn tower_governor_config(
    load: Load,
) -> GovernorConfigBuilder<PeerIpKeyExtractor, NoOpMiddleware> {
    GovernorConfigBuilder::default().const_period(load.refill).const_burst_size(load.burst)
}

pub(super) fn tower_governor_with_headers(load: Load) -> TowerGovernor<StateInformationMiddleware> {
    TowerGovernor::new(tower_governor_config(load).use_headers().finish().expect("a valid quota"))
}

fn tower_governor_unquoted() -> impl Batch {
    let config = tower_governor_config(Load::ADMIT).finish().expect("a valid quota");
    unquoted(TowerGovernor::new(config).layer(handler()))
}

fn tower_rate_tier(load: Load) -> TierLimitLayer {
    let quota = load.rate_tier_quota();
    let identify =
        |headers: &HeaderMap| Some(TierIdentity::new(headers.get(CLIENT)?.to_str().ok()?, "all"));
    TierLimitLayer::new(RateTier::builder().tier("all", quota).build()).identifier_fn(identify)
}

fn axum_governor(load: Load) -> axum_governor::GovernorLayer<IpAddr> {
    let config = axum_governor::GovernorConfigBuilder::default()
        .with_extractor(axum_governor::PeerIp::default())
        .expect_connect_info()
        .quota_default(load.governor_quota().into())
        .gc_disable();
    axum_governor::GovernorLayer::new(config.finish().expect("a valid quota"))
}

/// What every contender's layer can wrap.
pub(super) trait Handler: HttpService<Body, Future: Send> + Clone + Send + Sync {}

impl<S: HttpService<Body, Future: Send> + Clone + Send + Sync> Handler for S {}

/// Its response already has a header map when the quota is added, as most do.
fn typed_handler() -> impl Handler {
    service_fn(|request: Request| {
        black_box(&request);
        let mut response = Response::new(Body::empty());
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        ready(Ok(response))
    })
}

pub(super) fn handler() -> impl Handler {
    service_fn(|request: Request| {
        black_box(&request);
        ready(Ok(Response::new(Body::empty())))
    })
}

pub(super) trait HttpService<B>:
    Service<Request, Response = Response<B>, Error = Infallible> + 'static
{
}

impl<B, S: Service<Request, Response = Response<B>, Error = Infallible> + 'static> HttpService<B>
    for S
{
}

pub(super) fn bare(service: impl HttpService<Body>) -> Contender {
    Contender::new("no layer", unquoted(service))
}

pub(super) fn quoted<B: 'static>(
    name: &'static str,
    load: Load,
    service: impl HttpService<B>,
) -> Contender {
    Contender::new(name, http::requests(timing::runtime(), Tower(service), load, Headers::Quota))
}

pub(super) fn unquoted<B: 'static>(service: impl HttpService<B>) -> impl Batch {
    http::requests(timing::runtime(), Tower(service), Load::ADMIT, Headers::None)
}

struct Tower<S>(S);

impl<S, B> Server for Tower<S>
where
    S: Service<Request, Response = Response<B>, Error = Infallible> + 'static,
{
    type Response = Response<B>;

    async fn call(&mut self, peer: SocketAddr) -> Response<B> {
        let IpAddr::V4(client) = peer.ip() else { unreachable!("the clients use IPv4") };
        let mut request = Request::new(Body::empty());
        *request.uri_mut() = Uri::from_static("/products");
        request.headers_mut().insert(CLIENT, HeaderValue::from(client.to_bits()));
        request.extensions_mut().insert(ConnectInfo(peer));
        let Ok(service) = self.0.ready().await;
        let Ok(response) = service.call(request).await;
        response
    }

    fn status(response: &Response<B>) -> u16 {
        response.status().as_u16()
    }

    fn has_header(response: &Response<B>, name: &str) -> bool {
        response.headers().contains_key(name)
    }
}
