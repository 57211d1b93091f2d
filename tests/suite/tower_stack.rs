//! The layer keeps tower's contract, over services that are not axum's.

use std::convert::Infallible;
use std::future::ready;

use axum::http::{Request, Response};
use bytes::Bytes;
use futures_util::future::select;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use limiter_tower::{Clock, Gate, GateLayer, Outcome};
use tokio::net::TcpListener;
use tower::buffer::Buffer;
use tower::limit::ConcurrencyLimit;
use tower::util::BoxCloneSyncService;
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};

use crate::harness::{Client, Rig, at_once, build, one_limit};

cases!(tower_on_both_stores:
    a_refusal_is_a_response_over_any_stack,
    a_buffer_outside_shares_the_state,
    delayed_requests_ready_the_service_before_calling_it,
    a_waiter_holds_none_of_the_services_capacity,
    the_services_error_is_passed_on_and_is_a_failure,
    the_services_error_frees_its_slot_and_has_no_status,
);

type Plain = BoxCloneSyncService<Request<Incoming>, Response<Full<Bytes>>, BoxError>;

fn hello() -> Plain {
    Plain::new(service_fn(async |request: Request<Incoming>| {
        tokio::task::yield_now().await;
        match request.uri().path() {
            "/error" => Err("told to fail".into()),
            _ => Ok(Response::new(Full::from("hello"))),
        }
    }))
}

/// The last two panic if they are called without being readied.
fn stacks() -> [(&'static str, Plain); 3] {
    [
        ("plain", hello()),
        ("buffer", Plain::new(Buffer::new(hello(), 1))),
        ("concurrency", Plain::new(ConcurrencyLimit::new(hello(), 1))),
    ]
}

/// Serves with hyper alone, until the test's runtime ends.
async fn serve<S, B>(service: S) -> Client
where
    S: Service<Request<Incoming>, Response = Response<B>, Error = BoxError, Future: Send>,
    S: Clone + Send + 'static,
    B: hyper::body::Body<Data = Bytes, Error = Infallible> + Send + 'static,
{
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = Client::Tcp(listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, peer)) = listener.accept().await {
            let service = service.clone().map_request(move |mut request: Request<Incoming>| {
                request.extensions_mut().insert(peer);
                request
            });
            let (socket, service) = (TokioIo::new(socket), TowerToHyperService::new(service));
            tokio::spawn(http1::Builder::new().serve_connection(socket, service));
        }
    });
    client
}

async fn serve_behind(gate: &Gate, stack: Plain) -> Client {
    serve(GateLayer::new(gate).layer(stack)).await
}

async fn a_refusal_is_a_response_over_any_stack(rig: &Rig) {
    let gate = rig.gate(&one_limit("rate = '5/day', key = ['ip', 'query:stack']"));
    for (name, stack) in stacks() {
        let request = serve_behind(&gate, stack).await.get(&format!("/?stack={name}"));
        assert_eq!(at_once(vec![request.clone(); 10]).await, [[200; 5], [429; 5]].concat());
        let refused = request.await;
        refused.assert_limited_by("only");
        assert_eq!(refused.left_of(), (0, 5), "{name}");
    }
}

async fn a_buffer_outside_shares_the_state(rig: &Rig) {
    let gate = rig.gate(&one_limit("rate = '5/day'"));
    let client = serve(Buffer::new(GateLayer::new(&gate).layer(hello()), 2)).await;
    assert_eq!(at_once(vec![client.get("/"); 10]).await, [[200; 5], [429; 5]].concat());
}

async fn delayed_requests_ready_the_service_before_calling_it(rig: &Rig) {
    let rules = one_limit("algorithm = 'leaky_bucket', rate = '100/s', queue = 30");
    let gate = build(rig.builder(&rules).clock(Clock::system()));
    for (name, stack) in stacks() {
        let client = serve_behind(&gate, stack).await;
        assert_eq!(at_once(vec![client.get("/"); 10]).await, [200; 10], "{name}");
    }
}

async fn a_waiter_holds_none_of_the_services_capacity(rig: &Rig) {
    let gate = rig.gate(
        "limits.slow = { algorithm = 'leaky_bucket', rate = '1/h', queue = 1, key = 'query:stack' }
         routes.'/slow'.limits = ['slow']",
    );
    for (name, stack) in stacks() {
        let client = serve_behind(&gate, stack).await;
        let slow = client.get(&format!("/slow?stack={name}"));
        assert_eq!(slow.clone().status().await, 200);
        // One is refused, which shows that the other is waiting.
        let pair = select(slow.clone().into_future(), slow.into_future());
        let (refused, _waiter) = pair.await.factor_first();
        assert_eq!((refused.status, client.get("/").status().await), (429, 200), "{name}");
    }
}

async fn the_services_error_is_passed_on_and_is_a_failure(rig: &Rig) {
    let backend = "backends.db.breaker.min_calls = 1\nroutes.'*'.backend = 'db'";
    let gate = rig.gate(&(one_limit("rate = '5/day'") + backend));
    let handled = GateLayer::new(&gate).layer(hello()).then(|result| {
        let teapot = || Response::builder().status(418).body(Default::default()).unwrap();
        ready(Ok::<_, BoxError>(result.unwrap_or_else(|_| teapot())))
    });
    let client = serve(handled).await;
    assert_eq!(client.get("/error").status().await, 418);
    client.get("/").await.assert_problem(503, "breaker_open");
}

async fn the_services_error_frees_its_slot_and_has_no_status(rig: &Rig) {
    let rules = "backends.db = { concurrency = 1, breaker.min_calls = 1 }
                 routes.'*'.backend = 'db'";
    let builder = rig
        .builder(rules)
        .failure_fn(|answer| answer.status().is_none().then_some(Outcome::Ignore));
    let client = serve(GateLayer::new(&build(builder)).layer(hello())).await;
    for _ in 0..3 {
        assert!(client.get("/error").try_send().await.is_err());
    }
    assert_eq!(client.get("/").status().await, 200);
}
