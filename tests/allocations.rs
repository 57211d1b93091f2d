//! An admitted in-memory request with headers off allocates no more than the bare service does, but
//! for one box on a backend's route.
//!
//! Allocations are counted per thread, so tests that run side by side do not disturb each other.

use std::convert::Infallible;
use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::task::Poll;
use std::time::Duration;

use actix_web::HttpResponse;
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse, Transform, fn_service};
use actix_web::test::TestRequest;
use axum::body::Body;
use axum::extract::ConnectInfo;
use axum::http::{Request, Response};
use futures_util::FutureExt;
use limiter_actix::GateMiddleware;
use limiter_tower::{Gate, GateLayer, Limiter, Quota};
use tower::{Layer, ServiceExt, service_fn};

const PEER: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1)), 50_000);
/// Requests that are not counted: they make the key's entry and fill the frameworks' pools.
const WARM_UP: u64 = 10;
const COUNTED: u64 = 1000;

#[derive(Clone, Copy)]
struct Case {
    /// The file. Its limit `main` has a burst of exactly the requests sent, so that a refusal of one
    /// more proves that they were charged.
    file: &'static str,
    /// The key of `main`.
    key: &'static str,
    path: &'static str,
    headers: &'static [(&'static str, &'static str)],
    pending_once: bool,
}

const PLAIN: Case = Case {
    file: "routes.'*'.limits = ['main']",
    key: "ip",
    path: "/",
    headers: &[("host", "shop.example"), ("accept", "*/*")],
    pending_once: false,
};

impl Case {
    fn gate(self) -> Gate {
        let Self { file, key, .. } = self;
        let burst = WARM_UP + COUNTED;
        let main = format!("limits.main = {{ rate = '1/day', burst = {burst}, key = '{key}' }}");
        Gate::from_toml(&format!("responses.headers = []\n{main}\n{file}")).unwrap()
    }

    async fn handler(self) {
        let mut pending = self.pending_once;
        poll_fn(|cx| {
            if !std::mem::take(&mut pending) {
                return Poll::Ready(());
            }
            cx.waker().wake_by_ref();
            Poll::Pending
        })
        .await;
    }
}

/// The allocations of [`COUNTED`] calls of `admit`, after the warm-up.
fn allocations(mut admit: impl FnMut()) -> u64 {
    (0..WARM_UP).for_each(|_| admit());
    allocation_counter::measure(|| (0..COUNTED).for_each(|_| admit())).count_total
}

/// `bare` and `gated` each make a request, send it and give its status.
fn assert_adds(case: Case, bare: impl AsyncFn() -> u16, gated: impl AsyncFn() -> u16) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    let without = allocations(|| assert_eq!(runtime.block_on(bare()), 200));
    let with = allocations(|| assert_eq!(runtime.block_on(gated()), 200));
    assert_eq!(runtime.block_on(gated()), 429, "the limit was not charged");
    assert!(without > 0, "the counter missed the requests themselves");
    let added = if case.file.contains("backend") { COUNTED } else { 0 };
    assert_eq!(
        with,
        without + added,
        "allocations of {COUNTED} requests, with the gate and without"
    );
}

fn on_tower(case: Case) {
    let request = || {
        let mut request = Request::get(case.path).extension(ConnectInfo(PEER));
        for &(name, value) in case.headers {
            request = request.header(name, value);
        }
        request.body(Body::empty()).unwrap()
    };
    let bare = service_fn(move |_: Request<Body>| {
        case.handler().map(|()| Ok::<_, Infallible>(Response::new(Body::empty())))
    });
    let gated = GateLayer::new(&case.gate()).layer(bare);
    assert_adds(
        case,
        async || bare.oneshot(request()).await.unwrap().status().as_u16(),
        async || gated.clone().oneshot(request()).await.unwrap().status().as_u16(),
    );
}

fn on_actix(case: Case) {
    use actix_web::dev::Service;

    let request = || {
        let request = TestRequest::with_uri(case.path).peer_addr(PEER);
        let request = case.headers.iter().copied().fold(request, TestRequest::insert_header);
        let mut request = request.to_srv_request();
        // As the server delivers a GET; a `TestRequest` always has a stream.
        request.set_payload(Payload::None);
        request
    };
    let bare = fn_service(move |request: ServiceRequest| async move {
        case.handler().await;
        Ok::<ServiceResponse, actix_web::Error>(request.into_response(HttpResponse::Ok().finish()))
    });
    let gated = GateMiddleware::new(&case.gate()).new_transform(bare.clone()).into_inner().unwrap();
    assert_adds(
        case,
        async || bare.call(request()).await.unwrap().status().as_u16(),
        async || gated.call(request()).await.unwrap().status().as_u16(),
    );
}

macro_rules! on_both {
    ($($name:ident: $case:expr;)*) => {$(
        mod $name {
            use super::*;

            #[test]
            fn tower() {
                on_tower($case);
            }

            #[test]
            fn actix() {
                on_actix($case);
            }
        }
    )*};
}

on_both! {
    one_limit: PLAIN;
    three_limits: Case {
        file: "limits.everyone = { rate = '10000/day', key = 'global' }
               limits.each_route = { rate = '10000/day', key = ['route', 'ip'] }
               routes.'*'.limits = ['main', 'everyone', 'each_route']",
        ..PLAIN
    };
    a_route_with_parameters: Case {
        file: "limits.per_ip.rate = '10000/day'
               routes.'/shops/{*rest}'.limits = ['per_ip']
               routes.'GET /shops/{shop}/items/{id}'.limits = ['main']
               routes.'/healthz'.exempt = true",
        key: "param:id",
        path: "/shops/north/items/42?page=2",
        ..PLAIN
    };
    conditions_and_client_lists_on_a_segment_with_parameters: Case {
        file: "client = { deny = ['203.0.113.0/24'], except = ['192.0.2.1'] }
               routes.'/{name}.{ext}'.limits = ['main', 'paging']
               [limits.paging]
               rate = '10000/day'
               when = { method = 'GET', host = 'shop.example', query.page = 2, param.ext = 'json' }
               unless = [{ user = true }, { header.accept = 'text/csv' }, { cookie.beta = 'on' }]",
        key: "param:name",
        path: "/items.json?q=a%20b&page=2",
        headers: &[("host", "shop.example:8080"), ("accept", "*/*"), ("cookie", "a=1; beta=off")],
        ..PLAIN
    };
    a_header_key: Case {
        key: "header:x-api-key",
        headers: &[("host", "shop.example"), ("x-api-key", "0123456789abcdef0123456789abcdef")],
        ..PLAIN
    };
    a_client_behind_a_trusted_proxy: Case {
        file: "client.trusted_proxies = ['10.0.0.0/8']
               routes.'*'.limits = ['main']",
        headers: &[("host", "shop.example"), ("x-forwarded-for", "203.0.113.9, 10.0.0.2")],
        ..PLAIN
    };
    a_backend_whose_handler_is_pending_once: Case {
        file: "backends.db.timeout = '1min'
               routes.'*' = { limits = ['main'], backend = 'db', fallback.status = 203 }",
        pending_once: true,
        ..PLAIN
    };
    a_backend_with_slots: Case {
        file: "backends.db.concurrency = 1
               routes.'*' = { limits = ['main'], backend = 'db', priority = 'low' }",
        pending_once: true,
        ..PLAIN
    };
    a_backend_with_an_adaptive_limit: Case {
        file: "backends.db.concurrency = 'auto'
               routes.'*' = { limits = ['main'], backend = 'db' }",
        pending_once: true,
        ..PLAIN
    };
}

#[test]
fn a_limiter_checks_a_known_key_without_allocating() {
    let quota = Quota::token_bucket(WARM_UP + COUNTED, Duration::from_secs(365 * 86_400));
    let limiter = Limiter::new(quota.unwrap());
    let long = "k".repeat(1000);
    assert_eq!(allocations(|| assert!(limiter.check(PEER.ip()).is_allowed())), 0);
    assert_eq!(allocations(|| assert!(limiter.check(42_u64).is_allowed())), 0);
    assert_eq!(allocations(|| assert!(limiter.check("ann").is_allowed())), 0);
    assert_eq!(allocations(|| assert!(limiter.check(long.as_str()).is_allowed())), 0);
}
