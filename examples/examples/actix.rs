//! Limits per address and per user on actix-web.
//!
//! ```sh
//! cargo run -p limiter-examples --example actix
//! curl -i -H 'authorization: Bearer demo-token' http://127.0.0.1:3000/account   # the sixth gets 429
//! ```

use actix_web::body::MessageBody;
use actix_web::dev::{ServiceRequest, ServiceResponse};
use actix_web::http::header;
use actix_web::middleware::{Next, from_fn};
use actix_web::{App, HttpMessage, HttpServer, error, web};
use limiter_actix::{Gate, GateMiddleware, Identity, KeyPart, Limit, Route};

#[actix_web::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    // The gate logs set-up mistakes, with their fix.
    tracing_subscriber::fmt().init();

    // Or `Gate::from_file("limits.toml")?`. Build it outside the closure, which runs per worker.
    let gate = Gate::builder()
        .limit("per_ip", Limit::token_bucket("100/s"))
        .limit("per_user", Limit::token_bucket("5/min").key([KeyPart::User]))
        .route("*", Route::new().limit("per_ip"))
        .route("GET /account", Route::new().limit("per_user"))
        .route("/healthz", Route::new().exempt())
        .build()?;

    // The last middleware runs first, so the gate sees the identity.
    let app = move || {
        App::new()
            .route("/account", web::get().to(account))
            .route("/healthz", web::get().to(async || "ok\n"))
            .wrap(GateMiddleware::new(&gate))
            .wrap(from_fn(authenticate))
    };
    HttpServer::new(app).bind("127.0.0.1:3000")?.run().await?;
    Ok(())
}

/// Only attaches the identity. Rejecting here would let a client guess tokens without limit.
async fn authenticate(
    request: ServiceRequest,
    next: Next<impl MessageBody>,
) -> actix_web::Result<ServiceResponse<impl MessageBody>> {
    let authorization = request.headers().get(header::AUTHORIZATION);
    if let Some(identity) = authorization.and_then(|value| user_of(value.as_bytes())) {
        request.extensions_mut().insert(identity);
    }
    next.call(request).await
}

async fn account(identity: Option<web::ReqData<Identity>>) -> actix_web::Result<String> {
    let identity = identity.ok_or_else(|| error::ErrorUnauthorized(""))?;
    Ok(format!("hello, {}\n", identity.user()))
}

/// Stands in for a real check of a token or a session.
fn user_of(authorization: &[u8]) -> Option<Identity> {
    (authorization == b"Bearer demo-token").then(|| Identity::new("ann"))
}
