//! A [`Site`] as an actix-web app.

use std::time::Duration;

use actix_cors::Cors;
use actix_service::boxed::{self, BoxService};
use actix_web::body::BoxBody;
use actix_web::dev::{Service, ServiceRequest, ServiceResponse, Transform};
use actix_web::http::StatusCode;
use actix_web::http::header::HeaderMap;
use actix_web::middleware::{Compat, Next, NormalizePath, from_fn};
use actix_web::web::{self, Form, Json, Payload, ServiceConfig};
use actix_web::{App, Error, HttpMessage, HttpRequest, HttpResponse, HttpServer, Route, guard, rt};
use futures_util::future::LocalBoxFuture;
use limiter_actix::{GateMiddleware, Identity, Refusal, respond};

use super::handler::{Content, Handler, Order, WEBSOCKET_ACCEPT, identity};
use super::server::{Listener, Stop, WORKERS};
use super::site::{Layer, Login, Site};
use super::typed::REFUSAL;

type Boxed = BoxService<ServiceRequest, ServiceResponse, Error>;

pub(super) fn serve(site: Site, handler: Handler, listener: Listener, stop: Stop) {
    let app = move || {
        let escort = handler.clone();
        let door = from_fn(move |request: ServiceRequest, next: Next<BoxBody>| {
            if let Some(identity) = identity(text(request.headers())) {
                request.extensions_mut().insert(identity);
            }
            let escort = escort.clone();
            async move {
                let mut response = escort.escort(next.call(request)).await?;
                let refusal = response.response().extensions().get::<Refusal>().cloned();
                if let Some(refusal) = refusal {
                    let json = serde_json::to_string(&refusal).unwrap();
                    response.headers_mut().insert(REFUSAL.parse().unwrap(), json.parse().unwrap());
                }
                Ok::<_, Error>(response)
            }
        });
        App::new()
            .configure(|config| configure(config, &site, &handler))
            .wrap(Stack([&site.around[..], &site.layers].concat()))
            .wrap(door)
    };
    rt::System::new().block_on(async {
        let server = HttpServer::new(app)
            .workers(WORKERS)
            .disable_signals()
            .client_request_timeout(Duration::ZERO)
            // Drops the handler of a client that leaves, as axum does.
            .h1_allow_half_closed(false);
        let server = match listener {
            Listener::Tcp(listener) => server.listen(listener),
            Listener::Unix(listener) => server.listen_uds(listener),
        };
        let server = server.unwrap().run();
        let handle = server.handle();
        rt::spawn(server);
        stop.await.ok();
        handle.stop(false).await;
    });
}

fn configure(config: &mut ServiceConfig, site: &Site, handler: &Handler) {
    if site.answers_everything() {
        macro_rules! add {
            ($config:expr, $path:expr, $handler:expr) => {
                $config.route($path, web::to($handler))
            };
        }
        typed_handlers!(&mut *config, add, handler, limiter_actix, web::ReqData<Usage>)
            .route("/extract/json", web::to(async |Json(login): Json<Login>| login.email))
            .route("/extract/form", web::to(async |Form(login): Form<Login>| login.email))
            .route("/extract/bytes", web::to(async |body: web::Bytes| body))
            .default_service(route("*", handler));
    }
    for endpoint in &site.endpoints {
        let (method, path) = endpoint.method_and_path();
        let path = match path.split_once("{*") {
            Some((start, name)) => format!("{start}{{{}", name.replace('}', ":.*}")),
            None => path.to_owned(),
        };
        let takes = guard::fn_guard(move |request| {
            let sent = request.head().method.as_str();
            method.as_ref().is_none_or(|own| own == sent || (own == "GET" && sent == "HEAD"))
        });
        let resource = web::resource(path).guard(takes).route(route(&endpoint.pattern, handler));
        config.service(resource.wrap(Stack(endpoint.layers.clone())));
    }
    for (prefix, inner) in &site.nested {
        let scope = web::scope(prefix).configure(|config| configure(config, inner, handler));
        config.service(scope.wrap(Stack(inner.layers.clone())));
    }
}

fn route(pattern: &str, handler: &Handler) -> Route {
    let shared = (pattern.to_owned(), handler.clone());
    web::to(move |request: HttpRequest, upload: Payload| {
        let (pattern, handler) = shared.clone();
        async move {
            if request.headers().contains_key("upgrade") {
                let mut head = HttpResponse::SwitchingProtocols();
                return head.upgrade("websocket").insert_header(WEBSOCKET_ACCEPT).streaming(upload);
            }
            let order = Order::read(request.path(), text(request.headers()))
                .with(request.extensions().get(), request.extensions().get());
            if let Err(reply) = handler.check(&order).await {
                return respond(reply);
            }
            let answer = handler.run(&pattern, order, upload).await;
            let mut head = HttpResponse::build(StatusCode::from_u16(answer.status).unwrap());
            for header in answer.headers {
                head.append_header(header);
            }
            match answer.body {
                Content::Whole(text) => head.body(text),
                Content::Stream(chunks) => head.streaming(chunks),
            }
        }
    })
}

/// Middleware that is chosen at run time.
struct Stack(Vec<Layer>);

impl<S> Transform<S, ServiceRequest> for Stack
where
    S: Service<ServiceRequest, Response = ServiceResponse, Error = Error> + 'static,
{
    type Response = ServiceResponse;
    type Error = Error;
    type Transform = Boxed;
    type InitError = ();
    type Future = LocalBoxFuture<'static, Result<Boxed, ()>>;

    fn new_transform(&self, service: S) -> Self::Future {
        let (layers, mut service) = (self.0.clone(), boxed::service(service));
        Box::pin(async move {
            macro_rules! wrap {
                ($middleware:expr) => {
                    boxed::service(Compat::new($middleware).new_transform(service).await?)
                };
            }
            for layer in layers.iter().rev() {
                service = match layer {
                    Layer::Gate(gate) => wrap!(GateMiddleware::new(gate)),
                    Layer::Cors => wrap!(Cors::permissive()),
                    Layer::Normalize => wrap!(NormalizePath::trim()),
                    Layer::RequireUser => wrap!(from_fn(require_user)),
                };
            }
            Ok(service)
        })
    }
}

async fn require_user(
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse, Error> {
    if request.extensions().contains::<Identity>() {
        next.call(request).await
    } else {
        Ok(request.into_response(HttpResponse::Unauthorized()))
    }
}

fn text<'a>(headers: &'a HeaderMap) -> impl Fn(&str) -> Option<&'a str> {
    |name| headers.get(name)?.to_str().ok()
}
