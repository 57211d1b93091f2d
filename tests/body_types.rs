//! Keys from the body under tower, where a body can be of any type.
//!
//! One test fills the process's memory for bodies, which would evict those of the suite's tests.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::time::Duration;

use axum::BoxError;
use axum::body::{Body, HttpBody};
use axum::http::{HeaderMap, Request, Response};
use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use limiter_tower::{Gate, GateLayer, ManualClock};
use tower::{Layer, ServiceExt, service_fn};

const ANN: &str = "email=ann";

fn gate(settings: &str) -> Gate {
    gate_on(&ManualClock::new(), settings)
}

fn gate_on(time: &ManualClock, settings: &str) -> Gate {
    let rules = format!(
        "limits.only = {{ rate = '9/day', key = 'form:email', {settings} }}\nroutes.'*'.limits = ['only']"
    );
    let config = limiter_tower::Config::from_toml(&rules).unwrap();
    Gate::builder().config(config).clock(time.clock()).build().unwrap()
}

/// The status and the body of the answer. The handler tells what it has got.
async fn send<B>(gate: &Gate, body: B) -> (u16, String)
where
    B: HttpBody<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let handler = service_fn(|request: Request<B>| async move {
        let size = request.body().size_hint().exact();
        let text = match Body::new(request.into_body()).collect().await {
            Ok(all) => format!("{size:?} {:?} {:?}", all.trailers().cloned(), all.to_bytes()),
            Err(error) => error.to_string(),
        };
        Ok::<_, Infallible>(Response::new(text))
    });
    let request = Request::post("/").extension(SocketAddr::from(([192, 0, 2, 1], 1)));
    let gated = GateLayer::new(gate).layer(handler);
    let (head, body) = gated.oneshot(request.body(body).unwrap()).await.unwrap().into_parts();
    let body = body.collect().await.unwrap().to_bytes();
    (head.status.as_u16(), String::from_utf8(body.into()).unwrap())
}

#[tokio::test]
async fn a_body_is_put_back_with_its_size_and_its_trailers_or_the_request_fails_closed() {
    let (gate, full) = (gate("shadow = false"), Full::new(Bytes::from(ANN)));
    let whole = (200, r#"Some(9) None b"email=ann""#.to_owned());
    assert_eq!(send(&gate, ANN.to_owned()).await, whole);
    assert_eq!(send(&gate, full.clone()).await, whole);
    assert_eq!(send(&gate, Body::from(ANN)).await, whole);
    assert_eq!(send(&gate, full.clone().map_err(BoxError::from).boxed_unsync()).await, whole);
    let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 7.into())]);
    let body = Body::new(full.clone().with_trailers(async { Some(Ok(trailers)) }));
    assert!(send(&gate, body).await.1.ends_with(r#"Some({"sum": "7"}) b"email=ann""#));
    assert_eq!(gate.limit("only").unwrap().peek("ann").await.unwrap().remaining(), 4);

    let (status, text) = send(&gate, full.clone().boxed()).await;
    assert!(status == 500 && text.contains("axum::body::Body::new"), "{text}");
    assert_eq!(send(&self::gate("shadow = true"), full.boxed()).await, whole);
}

#[tokio::test]
async fn a_body_that_breaks_is_refused_unless_only_a_shadow_limit_reads_it() {
    let broken = || Body::from_stream(stream::iter([Ok(ANN), Err("cut off")]));
    assert_eq!(send(&gate("shadow = false"), broken()).await.0, 400);
    assert_eq!(send(&gate("shadow = true"), broken()).await, (200, "cut off".to_owned()));
}

#[tokio::test]
async fn stalled_bodies_give_way_to_new_ones_when_memory_is_short() {
    let gate = gate("shadow = false");
    let stalled = |first: Bytes| {
        let frames = stream::iter([Ok::<_, Infallible>(Frame::data(first))]);
        Body::new(StreamBody::new(frames.chain(stream::pending())))
    };
    // 512 of these fill the 32 MiB.
    let (large, mut waiting) = (Bytes::from(vec![b'a'; 64 << 10]), Vec::new());
    for _ in 0..520 {
        let mut request = Box::pin(send(&gate, stalled(large.clone())));
        assert!(request.as_mut().now_or_never().is_none());
        waiting.push(request);
        tokio::task::yield_now().await;
    }
    let slow = stream::iter(["email", "=ann"]).then(async |chunk| {
        tokio::task::yield_now().await;
        Ok::<_, Infallible>(chunk)
    });
    assert_eq!(send(&gate, Body::from_stream(slow)).await.0, 200);
    let ended: Vec<_> = waiting.iter_mut().map(|own| Some(own.now_or_never()?.0)).collect();
    assert_eq!(ended, [vec![Some(408); 9], vec![None; 511]].concat());
}

#[tokio::test]
async fn a_body_that_is_always_ready_with_nothing_meets_the_deadline() {
    let time = ManualClock::new();
    let gate = gate_on(&time, "shadow = false");
    let frames = stream::iter(0..100_000).map(move |number| {
        if number == 1_000 {
            time.advance(Duration::from_secs(11));
        }
        Ok::<_, Infallible>(Frame::data(Bytes::new()))
    });
    assert_eq!(send(&gate, Body::new(StreamBody::new(frames))).await.0, 408);
}
