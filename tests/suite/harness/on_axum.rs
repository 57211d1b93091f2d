//! A [`Site`] as an axum app.

use std::convert::Infallible;
use std::net::SocketAddr;

use axum::body::Body;
use axum::extract::Request;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, any, on};
use axum::serve::ListenerExt;
use axum::{Form, Json, Router, ServiceExt as _};
use hyper_util::rt::TokioIo;
use limiter_tower::{GateLayer, Identity, Refusal, respond};
use tokio::net::{TcpListener, UnixListener, unix};
use tower::layer::layer_fn;
use tower::util::BoxCloneSyncService;
use tower::{Layer as _, Service, ServiceExt};
use tower_http::cors::CorsLayer;
use tower_http::normalize_path::NormalizePath;

use super::handler::{Content, Handler, Order, WEBSOCKET_ACCEPT, identity};
use super::server::{Listener, Stop, WORKERS};
use super::site::{Endpoint, Layer, Login, Site};
use super::typed::REFUSAL;

type Boxed = BoxCloneSyncService<Request, Response, Infallible>;

pub(super) fn serve(site: Site, handler: Handler, listener: Listener, stop: Stop) {
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    runtime.worker_threads(WORKERS).enable_all().build().unwrap().block_on(async {
        let inner = wrap(&site.around, boxed(router(&site, &handler)));
        let door = from_fn(move |mut request: Request, next: Next| {
            if let Some(identity) = identity(text(request.headers())) {
                request.extensions_mut().insert(identity);
            }
            let handler = handler.clone();
            async move {
                let mut response = handler.escort(next.run(request)).await;
                if let Some(refusal) = response.extensions().get::<Refusal>() {
                    let json = serde_json::to_string(refusal).unwrap();
                    response.headers_mut().insert(REFUSAL, json.parse().unwrap());
                }
                response
            }
        });
        let app = boxed(door.layer(inner));
        match listener {
            Listener::Tcp(listener) => {
                let app = app.into_make_service_with_connect_info::<SocketAddr>();
                let listener = TcpListener::from_std(listener).unwrap();
                tokio::spawn(axum::serve(listener, app).into_future())
            }
            Listener::Unix(listener) => {
                let app = app.into_make_service_with_connect_info::<unix::SocketAddr>();
                // Axum passes on the address of a Unix socket only from a tapped listener.
                let listener = UnixListener::from_std(listener).unwrap().tap_io(|_| {});
                tokio::spawn(axum::serve(listener, app).into_future())
            }
        };
        stop.await.ok();
    });
}

fn router(site: &Site, handler: &Handler) -> Router {
    let mut router = Router::new();
    if site.answers_everything() {
        macro_rules! add {
            ($router:expr, $path:expr, $handler:expr) => {
                $router.route($path, any($handler))
            };
        }
        router = typed_handlers!(router, add, handler, limiter_tower, axum::Extension<Usage>)
            .route("/extract/json", any(async |Json(login): Json<Login>| login.email))
            .route("/extract/form", any(async |Form(login): Form<Login>| login.email))
            .route("/extract/bytes", any(async |body: bytes::Bytes| body))
            .fallback_service(method_router(&Endpoint::new("*"), handler));
    }
    for endpoint in &site.endpoints {
        router = router.route(endpoint.method_and_path().1, method_router(endpoint, handler));
    }
    for (prefix, inner) in &site.nested {
        router = router.nest(prefix, self::router(inner, handler));
    }
    let layers = site.layers.clone();
    router.layer(layer_fn(move |route| wrap(&layers, boxed(route))))
}

fn method_router(endpoint: &Endpoint, handler: &Handler) -> MethodRouter {
    let (handler, Endpoint { pattern, layers }) = (handler.clone(), endpoint.clone());
    let run = move |request: Request| async move {
        if request.headers().contains_key("upgrade") {
            return echo(request);
        }
        let order = Order::read(request.uri().path(), text(request.headers()))
            .with(request.extensions().get(), request.extensions().get());
        if let Err(reply) = handler.check(&order).await {
            return respond(reply).into_response();
        }
        let answer = handler.run(&pattern, order, request.into_body().into_data_stream()).await;
        let head = Response::builder().status(answer.status);
        let head = answer.headers.into_iter().fold(head, |head, (k, v)| head.header(k, v));
        let body = match answer.body {
            Content::Whole(text) => Body::from(text),
            Content::Stream(chunks) => Body::from_stream(chunks),
        };
        head.body(body).unwrap()
    };
    let router = match endpoint.method_and_path().0 {
        Some(method) => on(method.try_into().unwrap(), run),
        None => any(run),
    };
    router.layer(layer_fn(move |route| wrap(&layers, boxed(route))))
}

fn echo(request: Request) -> Response {
    tokio::spawn(async {
        let socket = TokioIo::new(hyper::upgrade::on(request).await.unwrap());
        let (mut incoming, mut outgoing) = tokio::io::split(socket);
        tokio::io::copy(&mut incoming, &mut outgoing).await
    });
    let headers = [("connection", "upgrade"), ("upgrade", "websocket"), WEBSOCKET_ACCEPT];
    (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
}

fn wrap(layers: &[Layer], service: Boxed) -> Boxed {
    layers.iter().rfold(service, |inner, layer| match layer {
        Layer::Gate(gate) => boxed(GateLayer::new(gate).layer(inner)),
        Layer::Cors => boxed(CorsLayer::permissive().layer(inner)),
        Layer::Normalize => boxed(NormalizePath::trim_trailing_slash(inner)),
        Layer::RequireUser => boxed(from_fn(require_user).layer(inner)),
    })
}

async fn require_user(request: Request, next: Next) -> Response {
    match request.extensions().get::<Identity>() {
        Some(_) => next.run(request).await,
        None => StatusCode::UNAUTHORIZED.into_response(),
    }
}

fn boxed<S>(service: S) -> Boxed
where
    S: Service<Request, Response: IntoResponse, Error = Infallible, Future: Send>,
    S: Clone + Send + Sync + 'static,
{
    Boxed::new(service.map_response(IntoResponse::into_response))
}

fn text<'a>(headers: &'a HeaderMap) -> impl Fn(&str) -> Option<&'a str> {
    |name| headers.get(name)?.to_str().ok()
}
