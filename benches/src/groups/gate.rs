//! Other configurations than one limit by address, through the tower layer with quota headers.

use std::net::{Ipv4Addr, SocketAddr};

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::{ConnectInfo, Request};
use axum::http::header::CONTENT_TYPE;
use axum::http::{self, HeaderName, HeaderValue, Method, Uri};
use axum::routing::get;
use governor::middleware::StateInformationMiddleware;
use limiter_tower::{Gate, GateLayer};
use tower::{Layer, ServiceExt};
use tower_governor::key_extractor::{GlobalKeyExtractor, KeyExtractor, SmartIpKeyExtractor};
use tower_governor::{GovernorError, GovernorLayer};

use super::Load;
use super::http::CLIENTS;
use super::tower::{self as layers, CLIENT, HttpService, bare, handler, quoted};
use crate::keys::{self, Cursor, Keys};
use crate::row::{OURS, Row, Score, Target, Unit};
use crate::timing;

/// A contender that took all clients for one would use up this burst, and fail the run.
const LOAD: Load = Load::EVERYDAY;
const PEER: &str = "tower_governor";
const FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
const OUTER_PROXY: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const INNER_PROXY: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);

pub(super) fn rows() -> Vec<Row> {
    let row = |name, target, measure: fn() -> Vec<Score>| {
        Row::new(format!("gate: time added, {name}"), Unit::Nanoseconds, target, measure)
    };
    let even = Target::Ratio(1.0);
    vec![
        row("a leaky bucket", even, leaky_bucket),
        row("three limits", Target::None, three_limits),
        row("1 route", even, || routes(1)),
        row("1,000 routes", even, || routes(1_000)),
        row("behind two proxies", Target::None, behind_proxies),
        row("a header key", Target::None, header_key),
        row("by the lag check", Target::AtMost(15.0), || by_setting("", "overload.shed = true")),
        row("by fairness", Target::AtMost(15.0), || {
            let db = |key| {
                format!(
                    "backends.db = {{ concurrency = 64, share_by = '{key}' }}\nroutes.'/products'.backend = 'db'"
                )
            };
            by_setting(&db("global"), &db("user"))
        }),
        row("by a backend's slots, breaker and timeout", Target::None, || {
            let db = "backends.db = { concurrency = 64, timeout = '2s' }";
            by_setting("", &format!("{db}\nroutes.'/products'.backend = 'db'"))
        }),
        row("by keeping a stale copy", Target::None, || {
            let db = "backends.db = {}\nroutes.'/products'.backend = 'db'\n";
            let stale = "routes.'/products'.stale = { max_age = '5min', audience = 'public' }";
            by_setting(db, &format!("{db}{stale}"))
        }),
        row("a key in 100 bytes of JSON", Target::None, || json_key(100)),
        row("a key in 50 KB of JSON", Target::None, || json_key(50_000)),
    ]
}

/// What our gate takes `with` some lines of its file, beyond what it takes `without`.
fn by_setting(without: &str, with: &str) -> Vec<Score> {
    let gate = |name, lines| {
        let layer = on_every_route(&format!("{lines}\n{}", limit("a", LOAD, "ip")), "'a'");
        quoted(name, LOAD, layer.layer(handler()))
    };
    timing::added(gate("without", without), vec![gate(OURS, with)])
}

/// A client's slot is free again long before its next request, so none waits.
fn leaky_bucket() -> Vec<Score> {
    let ours = on_every_route(
        "[limits.a]\nalgorithm = 'leaky_bucket'\nrate = '10000/s'\nqueue = 100",
        "'a'",
    );
    let peer = layers::tower_governor_with_headers(LOAD);
    beside_governor(ours.layer(handler()), peer.layer(handler()))
}

fn three_limits() -> Vec<Score> {
    let limits = [
        limit("a", LOAD, "ip"),
        limit("b", LOAD, &format!("header:{CLIENT}")),
        limit("c", Load::ADMIT_ONE_KEY, "global"),
    ];
    let ours = on_every_route(&limits.concat(), "'a', 'b', 'c'");
    let peer = (
        layers::tower_governor_with_headers(LOAD),
        governor(LOAD, ClientHeader),
        governor(Load::ADMIT_ONE_KEY, GlobalKeyExtractor),
    );
    beside_governor(ours.layer(handler()), peer.layer(handler()))
}

/// The peer has no rules for routes, and leaves all matching to the router.
fn routes(count: usize) -> Vec<Score> {
    let patterns: Vec<_> = (0..count).map(|at| format!("/api/kind{at}/{{id}}")).collect();
    let rule = |pattern| format!("[routes.'GET {pattern}']\nlimits = ['a']\n");
    let ours = layer(&(limit("a", LOAD, "ip") + &patterns.iter().map(rule).collect::<String>()));
    let router =
        || patterns.iter().fold(Router::new(), |router, path| router.route(path, get(async || ())));
    let uri = |pattern: &String| pattern.replace("{id}", "42").parse().expect("a path");
    let uris: Keys<Uri> = patterns.iter().map(uri).collect();
    let visiting = |router: Router| {
        let mut uris = Cursor::new(uris.clone(), 0);
        router.with_state::<()>(()).map_request(move |mut request: Request| {
            *request.uri_mut() = uris.advance().clone();
            request
        })
    };
    let peer = layers::tower_governor_with_headers(LOAD);
    let contenders = vec![
        quoted(OURS, LOAD, visiting(router().layer(ours))),
        quoted(PEER, LOAD, visiting(router().layer(peer))),
    ];
    timing::added(bare(visiting(router())), contenders)
}

fn behind_proxies() -> Vec<Score> {
    let trusted = format!("[client]\ntrusted_proxies = ['{OUTER_PROXY}', '{INNER_PROXY}']\n");
    let ours = on_every_route(&(trusted + &limit("a", LOAD, "ip")), "'a'");
    let contenders = vec![
        quoted(OURS, LOAD, proxied(ours.layer(handler()))),
        quoted(PEER, LOAD, proxied(governor(LOAD, SmartIpKeyExtractor).layer(handler()))),
    ];
    timing::added(bare(proxied(handler())), contenders)
}

fn proxied<B>(service: impl HttpService<B>) -> impl HttpService<B> {
    let hops = |client| format!("{client}, {OUTER_PROXY}").parse().expect("a header value");
    let values: Keys<HeaderValue> = keys::addresses(CLIENTS).iter().map(hops).collect();
    let mut values = Cursor::new(values, 0);
    service.map_request(move |mut request: Request| {
        request.headers_mut().insert(FORWARDED_FOR, values.advance().clone());
        request.extensions_mut().insert(ConnectInfo(SocketAddr::from((INNER_PROXY, 40_000))));
        request
    })
}

fn header_key() -> Vec<Score> {
    let ours = on_every_route(&limit("a", LOAD, &format!("header:{CLIENT}")), "'a'");
    beside_governor(ours.layer(handler()), governor(LOAD, ClientHeader).layer(handler()))
}

/// The peer cannot read a body, so it is handed the field by serde_json, from bytes that are already at hand.
fn json_key(size: usize) -> Vec<Score> {
    #[derive(serde::Deserialize)]
    struct Login<'a> {
        email: &'a str,
    }
    let item = r#"{"id":12345,"name":"a product","tags":["new","sale"]},"#;
    let items = item.repeat(size / item.len());
    let body = Bytes::from(format!(r#"{{"items":[{items}{{}}],"email":"ann@example.com"}}"#));
    let (load, parsed) = (Load::ADMIT_ONE_KEY, body.clone());
    let post = move |mut request: Request| {
        request.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        (*request.method_mut(), *request.body_mut()) = (Method::POST, body.clone().into());
        request
    };
    let parse = move |mut request: Request| {
        let login: Login<'_> = serde_json::from_slice(&parsed).expect("valid JSON");
        request.headers_mut().insert(CLIENT, login.email.parse().expect("a header value"));
        request
    };
    let ours = on_every_route(&limit("a", load, "json:email"), "'a'").layer(handler());
    let peer = governor(load, ClientHeader).layer(handler()).map_request(parse);
    let contenders = vec![
        quoted(OURS, load, ours.map_request(post.clone())),
        quoted("serde_json and tower_governor", load, peer.map_request(post.clone())),
    ];
    timing::added(bare(handler().map_request(post)), contenders)
}

fn beside_governor<B: 'static>(
    ours: impl HttpService<B>,
    peer: impl HttpService<Body>,
) -> Vec<Score> {
    timing::added(bare(handler()), vec![quoted(OURS, LOAD, ours), quoted(PEER, LOAD, peer)])
}

fn limit(name: &str, Load { refill, burst, .. }: Load, key: &str) -> String {
    format!("[limits.{name}]\nrate = '1/{}s'\nburst = {burst}\nkey = '{key}'\n", refill.as_secs())
}

fn on_every_route(file: &str, limits: &str) -> GateLayer {
    layer(&format!("{file}\n[routes.'*']\nlimits = [{limits}]"))
}

fn layer(file: &str) -> GateLayer {
    GateLayer::new(&Gate::from_toml(file).expect("a valid file"))
}

fn governor<K: KeyExtractor>(
    load: Load,
    key: K,
) -> GovernorLayer<K, StateInformationMiddleware, Body> {
    let config = layers::tower_governor_config(load).key_extractor(key).use_headers().finish();
    GovernorLayer::new(config.expect("a valid quota"))
}

#[derive(Clone)]
struct ClientHeader;

impl KeyExtractor for ClientHeader {
    type Key = HeaderValue;

    fn extract<T>(&self, request: &http::Request<T>) -> Result<HeaderValue, GovernorError> {
        request.headers().get(CLIENT).cloned().ok_or(GovernorError::UnableToExtractKey)
    }
}
