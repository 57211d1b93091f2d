//! An API with free and pro keys, a protected login and a metered stream. Its limits are in
//! `api.toml`.
//!
//! ```sh
//! cargo run -p limiter-examples --example api   # or add an address to listen on
//! curl -i -H 'x-api-key: free-key' http://127.0.0.1:3000/v1/me   # the sixth gets 429; try pro-key
//! curl -iN -H 'x-api-key: pro-key' -d 'one token a word' http://127.0.0.1:3000/v1/chat
//! curl -H 'x-api-key: pro-key' http://127.0.0.1:3000/v1/me       # four tokens fewer, not 200
//! curl -i -d '{"user":"ann","password":"guess"}' http://127.0.0.1:3000/login   # the sixth gets 429
//! ```

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::middleware::map_request;
use axum::response::Result;
use axum::routing::{get, post};
use axum::{Extension, Router};
use futures_util::{Stream, StreamExt, stream};
use limiter_tower::{Gate, GateLayer, Identity, Usage, respond};
use serde_json::Value;

const LIMITS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/api.toml");

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    tracing_subscriber::fmt().init();

    let gate = Gate::from_file(LIMITS)?;
    gate.watch(LIMITS)?;

    // The last layer runs first: identify, limit, and only then reject, so that guessing keys is
    // limited too.
    let app = Router::new()
        .route("/v1/me", get(me))
        .route("/v1/chat", post(chat))
        .route_layer(map_request(require_key))
        .route("/login", post(login))
        .layer(GateLayer::new(&gate))
        .layer(map_request(identify))
        .with_state(gate);

    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".into());
    let listener = tokio::net::TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

async fn identify(mut request: Request) -> Request {
    let key = request.headers().get("x-api-key");
    if let Some(identity) = key.and_then(|key| owner_of(key.as_bytes())) {
        request.extensions_mut().insert(identity);
    }
    request
}

async fn require_key(request: Request) -> Result<Request, StatusCode> {
    request.extensions().get::<Identity>().ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(request)
}

/// Shows the caller's balance without charging it.
async fn me(State(gate): State<Gate>, Extension(caller): Extension<Identity>) -> Result<String> {
    let (user, plan) = (caller.user(), caller.plan().unwrap_or("free"));
    let tokens = gate.limit("tokens").ok_or(StatusCode::INTERNAL_SERVER_ERROR)?.plan(plan);
    let balance = tokens.peek(user).await.map_err(|_| StatusCode::SERVICE_UNAVAILABLE)?;
    Ok(format!("{user}, on the {plan} plan, has {} tokens left\n", balance.remaining()))
}

/// The gate holds the route's estimate, and settles the difference when the stream ends.
async fn chat(Extension(usage): Extension<Usage>, prompt: String) -> Body {
    // Without any report, an empty answer would cost the estimate.
    usage.report(0);
    Body::from_stream(generate(&prompt).inspect(move |_| usage.add(1)).map(Ok::<_, Infallible>))
}

/// The route's limit stops one address that tries many accounts. This one stops many addresses
/// that try one account, at the price that they can keep its owner waiting too.
async fn login(State(gate): State<Gate>, body: String) -> Result<&'static str> {
    let body: Value = serde_json::from_str(&body).map_err(|_| StatusCode::BAD_REQUEST)?;
    let field = |name: &str| body[name].as_str().ok_or(StatusCode::BAD_REQUEST);
    // Every spelling of an account must share one bucket.
    let (user, password) = (field("user")?.to_lowercase(), field("password")?);

    // Charge before checking the password, or parallel guesses would all get through.
    let attempts = gate.limit("account_logins").ok_or(StatusCode::INTERNAL_SERVER_ERROR)?;
    attempts.check(user.as_str()).await.map_err(respond)?;
    if !is_password_of(&user, password) {
        return Err(StatusCode::UNAUTHORIZED.into());
    }
    if let Err(error) = attempts.reset(user.as_str()).await {
        tracing::warn!(%error, "cannot forget an account's failed logins");
    }
    Ok("welcome\n")
}

/// Stands in for a table of API keys.
fn owner_of(key: &[u8]) -> Option<Identity> {
    match key {
        b"free-key" => Some(Identity::new("ann").with_plan("free")),
        b"pro-key" => Some(Identity::new("bob").with_plan("pro")),
        _ => None,
    }
}

/// Stands in for a check of a password hash.
fn is_password_of(user: &str, password: &str) -> bool {
    (user, password) == ("ann", "demo-password")
}

/// Stands in for a language model: echoes the prompt, one token for each word.
fn generate(prompt: &str) -> impl Stream<Item = String> + use<> {
    let tokens: Vec<_> = prompt.split_whitespace().map(|word| format!("{word}\n")).collect();
    stream::iter(tokens).then(async |token| {
        tokio::time::sleep(Duration::from_millis(50)).await;
        token
    })
}
