//! The demo on actix-web.

use std::io;
use std::time::Duration;

use actix_web::dev::Service;
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderMap, HeaderValue};
use actix_web::{App, HttpMessage, HttpRequest, HttpResponse, HttpServer, web};
use limiter_actix::{Console, Gate, GateMiddleware};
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
    workers: usize,
) -> io::Result<()> {
    let (gate, console) = (gate.clone(), console.clone());
    let app = move || {
        let gated = web::scope("")
            .default_service(web::to(handle))
            .wrap(GateMiddleware::new(&gate))
            .wrap_fn(|request, inner| {
                if let Some(identity) = demo::identify(request.headers()) {
                    request.extensions_mut().insert(identity);
                }
                inner.call(request)
            });
        App::new()
            .app_data(web::ThinData(pool.clone()))
            .app_data(web::ThinData(metrics.clone()))
            .app_data(web::ThinData(gate.clone()))
            .service(web::resource(monitor::METRICS_PATH).get(metrics_page))
            .service(web::resource(monitor::STATUS_PATH).get(status_page))
            .service(limiter_actix::console(monitor::CONSOLE_PATH, &console))
            .service(gated)
    };
    HttpServer::new(app)
        .workers(workers)
        // As on axum, a signal ends the process at once, and a request's head has no deadline.
        .disable_signals()
        .client_request_timeout(Duration::ZERO)
        .listen(listener.into_std()?)?
        .run()
        .await
}

async fn metrics_page(metrics: web::ThinData<PrometheusHandle>) -> HttpResponse {
    HttpResponse::Ok().content_type(monitor::METRICS_TYPE).body(metrics.render())
}

async fn status_page(gate: web::ThinData<Gate>) -> HttpResponse {
    HttpResponse::Ok().content_type(monitor::STATUS_TYPE).body(monitor::status(&gate))
}

async fn handle(
    pool: web::ThinData<Pool>,
    request: HttpRequest,
    upload: web::Payload,
) -> HttpResponse {
    let usage = request.extensions().get().cloned();
    let Answer { status, served, body } =
        demo::handle(&pool, request.path(), request.headers(), usage, upload).await;
    let status = StatusCode::from_u16(status).expect("the demo answers with valid statuses");
    let mut response = HttpResponse::build(status);
    response.insert_header((demo::SERVED_HEADER, served)).content_type(demo::CONTENT_TYPE);
    match body {
        Body::Whole(text) => response.body(text),
        Body::Trickle(chunks) => response.streaming(chunks),
    }
}

impl Headers for HeaderMap {
    fn first(&self, name: &str) -> Option<&[u8]> {
        self.get(name).map(HeaderValue::as_bytes)
    }
}
