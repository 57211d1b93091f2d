//! Middleware around an actix-web app whose handler answers at once.

use std::net::SocketAddr;

use actix_governor::governor::middleware::StateInformationMiddleware;
use actix_governor::{Governor, GovernorConfig, GovernorConfigBuilder, PeerIpKeyExtractor};
use actix_http::Request;
use actix_web::dev::{Service, ServiceResponse};
use actix_web::test::{TestRequest, init_service};
use actix_web::{App, Error, HttpResponse, web};
use limiter_actix::GateMiddleware;

use super::Load;
use super::http::{self, Headers, Server};
use crate::row::{OURS, Row, Target, Unit};
use crate::timing::{self, Contender};

pub(super) fn rows() -> Vec<Row> {
    vec![
        Row::new("actix: time added, quota headers", Unit::Nanoseconds, Target::Ratio(2.0), || {
            let bare = contender(
                "no middleware",
                Load::ADMIT,
                Headers::None,
                init_service(App::new().configure(route)),
            );
            timing::added(bare, contenders(Load::ADMIT))
        }),
        Row::new("actix: a whole refusal", Unit::Nanoseconds, Target::None, || {
            timing::whole(contenders(Load::REFUSE))
        }),
    ]
}

fn contenders(load: Load) -> Vec<Contender> {
    let ours = GateMiddleware::new(&http::gate(load, Headers::Quota));
    let governor = Governor::new(&governor_config(load));
    vec![
        contender(OURS, load, Headers::Quota, init_service(App::new().configure(route).wrap(ours))),
        contender(
            "actix-governor",
            load,
            Headers::Quota,
            init_service(App::new().configure(route).wrap(governor)),
        ),
    ]
}

pub(super) fn governor_config(
    load: Load,
) -> GovernorConfig<PeerIpKeyExtractor, StateInformationMiddleware> {
    let config = GovernorConfigBuilder::default()
        .period(load.refill)
        .burst_size(load.burst)
        .use_headers()
        .finish();
    config.expect("a valid quota")
}

fn route(config: &mut web::ServiceConfig) {
    config.route("/products", web::get().to(HttpResponse::Ok));
}

fn contender<S, B: 'static>(
    name: &'static str,
    load: Load,
    headers: Headers,
    app: impl Future<Output = S>,
) -> Contender
where
    S: Service<Request, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    let runtime = timing::runtime();
    let app = runtime.block_on(app);
    Contender::new(name, http::requests(runtime, Actix(app), load, headers))
}

struct Actix<S>(S);

impl<S, B> Server for Actix<S>
where
    S: Service<Request, Response = ServiceResponse<B>, Error = Error> + 'static,
{
    type Response = ServiceResponse<B>;

    async fn call(&mut self, peer: SocketAddr) -> ServiceResponse<B> {
        let request = TestRequest::with_uri("/products").peer_addr(peer).to_request();
        self.0.call(request).await.expect("a response")
    }

    fn status(response: &ServiceResponse<B>) -> u16 {
        response.status().as_u16()
    }

    fn has_header(response: &ServiceResponse<B>, name: &str) -> bool {
        response.headers().contains_key(name)
    }
}
