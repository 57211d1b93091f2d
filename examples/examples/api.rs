//! A multi-tenant API: monthly quotas by plan, five exports at once, metered tokens and a protected
//! login. Its limits are in `api.toml`. With `REDIS_URL` set, any number of replicas share them.
//!
//! ```sh
//! cargo run -p limiter-examples --example api   # or add an address to listen on
//! curl -iN -H 'x-api-key: free-key' -d '' http://127.0.0.1:3000/v1/exports   # a sixth at once gets 429
//! curl -iN -H 'x-api-key: pro-key' -d 'one token a word' http://127.0.0.1:3000/v1/chat
//! curl -H 'x-api-key: pro-key' http://127.0.0.1:3000/usage   # also try acme-key and late-key
//! curl -i --json '{"email":"ann@example.com","password":"guess"}' http://127.0.0.1:3000/login
//! ```

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::{map_request, map_request_with_state};
use axum::routing::{get, post};
use axum::{Extension, Json, Router};
use futures_util::{Stream, StreamExt, stream};
use limiter_tower::{
    Cache, Config, ConfigError, Decision, Gate, GateLayer, Identity, Rejection, StoreConfig, Usage,
};
use serde::Deserialize;

pub(crate) const LIMITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/api.toml");

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().init();

    let mut config = Config::from_file(LIMITS)?;
    if let Ok(url) = std::env::var("REDIS_URL") {
        config = config.store(StoreConfig::url(url, "api"));
    }
    let gate = Gate::builder().config(config).build()?;
    gate.watch(LIMITS)?;

    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app(gate)?.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

pub(crate) fn app(gate: Gate) -> Result<Router, ConfigError> {
    // Keys are looked up before any limit applies, so the budget keeps guesses from the database.
    let tenants =
        Cache::builder("tenants", Duration::from_secs(60)).budget("500/s".parse()?).build()?;

    // The last layer runs first: identify, limit, and only then reject, so that guessing keys is
    // limited too.
    Ok(Router::new()
        .route("/usage", get(usage))
        .route("/v1/exports", post(export))
        .route("/v1/chat", post(chat))
        .route_layer(map_request(require_key))
        .route("/login", post(login))
        .layer(GateLayer::new(&gate))
        .layer(map_request_with_state(tenants, identify))
        .with_state(gate))
}

async fn identify(
    State(tenants): State<Cache<String, Identity>>,
    mut request: Request,
) -> Result<Request, Rejection> {
    if let Some(key) = request.headers().get("x-api-key").and_then(|key| key.to_str().ok())
        && let Some(tenant) = tenants.get_or_load_ref(key, find_tenant).await?
    {
        request.extensions_mut().insert(tenant);
    }
    Ok(request)
}

async fn require_key(request: Request) -> Result<Request, StatusCode> {
    request.extensions().get::<Identity>().ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(request)
}

/// Shows what the tenant has left, without charging it.
async fn usage(
    State(gate): State<Gate>,
    Extension(tenant): Extension<Identity>,
) -> Result<Json<BTreeMap<&'static str, Decision>>, Rejection> {
    let mut left = BTreeMap::new();
    for name in ["monthly", "exports", "tokens"] {
        if let Some(limit) = gate.limit(name) {
            left.insert(name, limit.for_identity(&tenant).peek(tenant.user()).await?);
        }
    }
    Ok(Json(left))
}

/// The export's place is held until its body ends, or its client leaves.
async fn export() -> Body {
    let rows = (1..=200).map(|row| format!("{row},widget"));
    Body::from_stream(slowly(rows.collect()).map(Ok::<_, Infallible>))
}

/// The gate holds the route's estimate, and settles the difference when the stream ends.
async fn chat(usage: Usage, prompt: String) -> Body {
    // Without any report, an empty answer would cost the estimate.
    usage.report(0);
    let tokens = slowly(prompt.split_whitespace().map(str::to_owned).collect());
    Body::from_stream(tokens.inspect(move |_| usage.add(1)).map(Ok::<_, Infallible>))
}

#[derive(Deserialize)]
struct Login {
    email: String,
    password: String,
}

/// Stands in for a check of a password hash. The gate counts the 401s.
async fn login(Json(Login { email, password }): Json<Login>) -> StatusCode {
    let is_right =
        email.trim().eq_ignore_ascii_case("ann@example.com") && password == "demo-password";
    if is_right { StatusCode::OK } else { StatusCode::UNAUTHORIZED }
}

/// Stands in for a query of the table of API keys.
async fn find_tenant(key: String) -> Result<Option<Identity>, ConfigError> {
    let (tenant, plan, negotiated) = match key.as_str() {
        "free-key" => ("ann", "free", None),
        "pro-key" => ("bob", "pro", None),
        "acme-key" => ("acme", "pro", Some("25000000/month")),
        "late-key" => ("cat", "suspended", None),
        _ => return Ok(None),
    };
    let identity = Identity::new(tenant).with_plan(plan);
    Ok(Some(match negotiated {
        Some(quota) => identity.with_quota("monthly", quota.parse()?),
        None => identity,
    }))
}

/// Stands in for a long query, or a language model.
fn slowly(lines: Vec<String>) -> impl Stream<Item = String> {
    stream::iter(lines).then(async |line| {
        tokio::time::sleep(Duration::from_millis(50)).await;
        line + "\n"
    })
}
