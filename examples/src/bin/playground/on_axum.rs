//! The demo on axum.

use std::io;
use std::net::SocketAddr;

use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, Response, header};
use axum::response::IntoResponse;
use axum::routing::get;
use axum::{Router, body, middleware};
use limiter_tower::{Console, Gate, GateLayer};
use metrics_exporter_prometheus::PrometheusHandle;
use tokio::net::TcpListener;

use crate::demo::{self, Answer, Body, Headers, Pool};
use crate::monitor;

pub(crate) async fn serve(
    gate: &Gate,
    console: &Console,
    metrics: PrometheusHandle,
    pool: Pool,
    listener: TcpListener,
) -> io::Result<()> {
    let watched = gate.clone();
    let status =
        async move || ([(header::CONTENT_TYPE, monitor::STATUS_TYPE)], monitor::status(&watched));
    let metrics = async move || ([(header::CONTENT_TYPE, monitor::METRICS_TYPE)], metrics.render());
    // A layer covers only the routes that were there before it.
    let app = gated(gate, pool)
        .merge(limiter_tower::console(monitor::CONSOLE_PATH, console))
        .route(monitor::METRICS_PATH, get(metrics))
        .route(monitor::STATUS_PATH, get(status));
    axum::serve(listener, app.into_make_service_with_connect_info::<SocketAddr>()).await
}

/// The demo handler behind the gate.
pub(crate) fn gated(gate: &Gate, pool: Pool) -> Router {
    let app = Router::new().fallback(handle).with_state(pool);
    app.layer(GateLayer::new(gate)).layer(middleware::map_request(identify))
}

async fn identify(mut request: Request) -> Request {
    if let Some(identity) = demo::identify(request.headers()) {
        request.extensions_mut().insert(identity);
    }
    request
}

async fn handle(State(pool): State<Pool>, request: Request) -> impl IntoResponse {
    let (head, upload) = request.into_parts();
    let usage = head.extensions.get().cloned();
    let Answer { status, served, body } =
        demo::handle(&pool, head.uri.path(), &head.headers, usage, upload.into_data_stream()).await;
    Response::builder()
        .status(status)
        .header(demo::SERVED_HEADER, served)
        .header(header::CONTENT_TYPE, demo::CONTENT_TYPE)
        .body(match body {
            Body::Whole(text) => text.into(),
            Body::Trickle(chunks) => body::Body::from_stream(chunks),
        })
        .expect("the demo answers with valid statuses and headers")
}

impl Headers for HeaderMap {
    fn first(&self, name: &str) -> Option<&[u8]> {
        self.get(name).map(HeaderValue::as_bytes)
    }
}
