//! Limits per address and per user on axum.
//!
//! ```sh
//! cargo run -p limiter-examples --example axum
//! curl -i -H 'authorization: Bearer demo-token' http://127.0.0.1:3000/account   # the sixth gets 429
//! ```

use std::net::SocketAddr;

use axum::extract::Request;
use axum::http::{StatusCode, header};
use axum::routing::get;
use axum::{Extension, Router, middleware};
use limiter_tower::{Gate, GateLayer, Identity, KeyPart, Limit, Route};

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The gate logs set-up mistakes, with their fix.
    tracing_subscriber::fmt().init();

    // Or `Gate::from_file("limits.toml")?`.
    let gate = Gate::builder()
        .limit("per_ip", Limit::token_bucket("100/s"))
        .limit("per_user", Limit::token_bucket("5/min").key([KeyPart::User]))
        .route("*", Route::new().limit("per_ip"))
        .route("GET /account", Route::new().limit("per_user"))
        .route("/healthz", Route::new().exempt())
        .build()?;

    // The last layer runs first, so the gate sees the identity.
    let app = Router::new()
        .route("/account", get(account))
        .route("/healthz", get(async || "ok\n"))
        .layer(GateLayer::new(&gate))
        .layer(middleware::map_request(authenticate));

    let listener = tokio::net::TcpListener::bind("127.0.0.1:3000").await?;
    // The connect info gives the gate the client's address.
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?;
    Ok(())
}

/// Only attaches the identity. Rejecting here would let a client guess tokens without limit.
async fn authenticate(mut request: Request) -> Request {
    let authorization = request.headers().get(header::AUTHORIZATION);
    if let Some(identity) = authorization.and_then(|value| user_of(value.as_bytes())) {
        request.extensions_mut().insert(identity);
    }
    request
}

async fn account(identity: Option<Extension<Identity>>) -> Result<String, StatusCode> {
    let identity = identity.ok_or(StatusCode::UNAUTHORIZED)?;
    Ok(format!("hello, {}\n", identity.user()))
}

/// Stands in for a real check of a token or a session.
fn user_of(authorization: &[u8]) -> Option<Identity> {
    (authorization == b"Bearer demo-token").then(|| Identity::new("ann"))
}
