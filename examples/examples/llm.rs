//! An endpoint that streams from an LLM vendor and charges the tenant's tokens. The vendor is a stand-in
//! in this process, which answers with one token a line.
//!
//! ```sh
//! cargo run -p limiter-examples --example llm   # or add an address to listen on
//! curl -iN -H 'x-tenant: acme' -d 'one token a word' http://127.0.0.1:3000/chat
//! curl -iN -H 'x-tenant: acme' -d 'busy' http://127.0.0.1:3000/chat   # the vendor asks for 30 s of peace
//! ```

use std::convert::Infallible;
use std::error::Error;
use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::middleware::map_request;
use axum::response::{IntoResponse, Response};
use axum::routing::post;
use axum::{Extension, Router};
use futures_util::{TryStreamExt, stream};
use limiter_tower::{BackendMiddleware, Gate, GateLayer, Identity, Rejection, Reply, Usage};
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware};
use tokio::net::TcpListener;

const LIMITS: &str = r#"
    [limits.tokens]         # the tenant's own quota: 429
    algorithm = "sliding_window"
    rate = "10000/day"
    key = "user"
    metered = true
    charge_on = ["2xx"]

    [limits.vendor_rate]    # a little under the vendor's 20 a second: 503
    algorithm = "leaky_bucket"
    rate = "19.5/s"
    max_wait = "2s"

    [backends.vendor]
    limits = ["vendor_rate"]
    timeout = "10s"
    concurrency = 100

    [routes."POST /chat"]
    limits = [{ name = "tokens", cost = 500 }]
"#;

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let address = std::env::args().nth(1).unwrap_or_else(|| "127.0.0.1:3000".into());
    let listener = TcpListener::bind(address).await?;
    println!("listening on http://{}", listener.local_addr()?);
    let app = app(start_vendor().await?)?;
    Ok(axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await?)
}

pub(crate) fn app(vendor_url: String) -> Result<Router, Box<dyn Error>> {
    let gate = Gate::from_toml(LIMITS)?;
    let vendor = BackendMiddleware::new(&gate.backend("vendor").ok_or("no backend `vendor`")?);
    let client =
        ClientBuilder::new(reqwest::Client::builder().no_proxy().build()?).with(vendor).build();
    let chat = async move |usage, Extension(tenant), prompt| {
        chat(&client, &vendor_url, tenant, usage, prompt).await
    };
    Ok(Router::new()
        .route("/chat", post(chat))
        .layer(GateLayer::new(&gate))
        .layer(map_request(identify)))
}

async fn chat(
    client: &ClientWithMiddleware,
    url: &str,
    tenant: Identity,
    usage: Usage,
    prompt: String,
) -> Result<Body, Rejection> {
    // The key lets a POST be retried, and the tenant makes the vendor's slots fair.
    let request = client.post(url).header("idempotency-key", fastrand::u64(..));
    let answer = match request.with_extension(tenant).body(prompt).send().await {
        Ok(answer) if answer.status().is_success() => answer,
        // The vendor's 429 is about our quota, so the tenant must not get it.
        Ok(answer) => return Err(Reply::new(if answer.status() == 429 { 503 } else { 502 }).into()),
        Err(error) => {
            let refusal = BackendMiddleware::refusal(&error).cloned();
            return Err(refusal.map_or(Reply::new(502), Reply::from).into());
        }
    };
    Ok(Body::from_stream(answer.bytes_stream().inspect_ok(move |chunk| {
        usage.add(chunk.iter().filter(|byte| **byte == b'\n').count() as u64);
    })))
}

/// Stands in for real authentication.
async fn identify(mut request: Request) -> Result<Request, StatusCode> {
    let name = request.headers().get("x-tenant").and_then(|name| name.to_str().ok());
    let tenant = Identity::new(name.ok_or(StatusCode::UNAUTHORIZED)?);
    request.extensions_mut().insert(tenant);
    Ok(request)
}

pub(crate) async fn start_vendor() -> std::io::Result<String> {
    async fn complete(prompt: String) -> Response {
        if prompt == "busy" {
            return (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "30")]).into_response();
        }
        let lines = prompt.split_whitespace().map(|word| Ok::<_, Infallible>(format!("{word}\n")));
        Body::from_stream(stream::iter(Vec::from_iter(lines))).into_response()
    }
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let url = format!("http://{}/", listener.local_addr()?);
    tokio::spawn(axum::serve(listener, Router::new().route("/", post(complete))).into_future());
    Ok(url)
}
