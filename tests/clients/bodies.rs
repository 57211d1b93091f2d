//! What a streamed answer holds, and the types of request body that tower can send twice.

use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::response::Response;
use futures_util::stream;
use http_body_util::{BodyExt, Empty, Full};
use limiter_tower::{Backend, BackendConfig, BackendLayer, BreakerState, Identity, Reason};
use parking_lot::Mutex;
use tokio::sync::mpsc;
use tower::{BoxError, Layer, ServiceExt, service_fn};

use crate::support::*;

/// A body that goes on until the sender is dropped.
fn open_stream() -> (mpsc::UnboundedSender<io::Result<&'static str>>, Body) {
    let (sender, mut chunks) = mpsc::unbounded_channel();
    sender.send(Ok("begun")).unwrap();
    (sender, Body::from_stream(stream::poll_fn(move |cx| chunks.poll_recv(cx))))
}

#[tokio::test]
async fn a_stream_holds_its_slot_or_place_until_it_ends_or_is_dropped() {
    let place = "limits = 'one'\n[limits.one]\nalgorithm = 'concurrency'\nin_flight = 1";
    for kind in BOTH {
        for (settings, reason) in
            [("concurrency = 1", Reason::Overloaded), (place, Reason::BackendLimited)]
        {
            let rig = Rig::new(kind, settings).await;
            for is_read in [true, false] {
                let (sender, body) = open_stream();
                rig.will_answer([Response::new(body)]);
                let mut body =
                    rig.send(Request::get("/"), Payload::Text("")).await.unwrap().into_body();
                assert_eq!(rig.get().await, Err(Failure::Refused(reason)));
                drop(sender);
                if is_read {
                    assert_eq!((&mut body).collect().await.unwrap().to_bytes(), "begun");
                } else {
                    drop(body);
                }
                assert_eq!(rig.get().await, Ok(200), "{kind:?} {settings}");
            }
        }
    }
}

#[tokio::test]
async fn a_stream_that_breaks_is_a_failure_and_is_not_retried() {
    for kind in BOTH {
        let rig = Rig::new(kind, "breaker = { min_calls = 1, open_for = '1h' }").await;
        let (sender, body) = open_stream();
        rig.will_answer([Response::new(body)]);
        let response = rig.send(Request::get("/"), Payload::Text("")).await.unwrap();
        sender.send(Err(io::Error::other("gone"))).unwrap();
        assert!(response.into_body().collect().await.is_err());
        assert_eq!((rig.backend.breaker_state(), rig.calls()), (BreakerState::Open, 1));
    }
}

#[tokio::test]
async fn a_small_answer_of_known_length_holds_its_slot_and_is_a_failure_if_it_breaks() {
    for kind in BOTH {
        let rig =
            Rig::new(kind, "concurrency = 1\nbreaker = { min_calls = 1, open_for = '1h' }").await;
        let (sender, body) = open_stream();
        rig.will_answer([Response::builder().header("content-length", 100).body(body).unwrap()]);
        let response = rig.send(Request::get("/"), Payload::Text("")).await.unwrap();
        assert_eq!(rig.get().await, Err(Failure::Refused(Reason::Overloaded)));
        sender.send(Err(io::Error::other("gone"))).unwrap();
        assert!(response.into_body().collect().await.is_err());
        assert_eq!(rig.backend.breaker_state(), BreakerState::Open);
    }
}

#[tokio::test]
async fn a_broken_upload_is_not_the_vendors_failure() {
    for kind in BOTH {
        let rig = Rig::new(kind, "breaker = { min_calls = 1, open_for = '1h' }").await;
        assert_eq!(rig.status(Request::post("/"), Payload::Broken).await, Err(Failure::NoAnswer));
        assert_eq!(rig.backend.breaker_state(), BreakerState::Closed, "{kind:?}");
    }
}

#[tokio::test]
async fn an_identity_makes_a_caller_whose_failures_cut_off_nobody_else() {
    for kind in BOTH {
        let rig =
            Rig::new(kind, "breaker = { min_calls = 3, open_for = '1h', window = '1h' }").await;
        let post =
            |user| rig.status(Request::post("/").extension(Identity::new(user)), Payload::Text(""));
        rig.will_say([500, 200, 500]);
        assert_eq!(
            [post("eve").await, post("ann").await, post("eve").await],
            [500, 200, 500].map(Ok)
        );
        assert_eq!(post("eve").await, Err(Failure::Refused(Reason::BreakerOpen)));
        assert_eq!(post("ann").await, Ok(200));
    }
}

/// What each attempt at a PUT delivers to a service that always fails.
async fn delivered<B>(body: B) -> Vec<Bytes>
where
    B: HttpBody<Data = Bytes, Error: std::fmt::Debug> + Send + 'static,
{
    let seen = Arc::new(Mutex::new(Vec::new()));
    let own = seen.clone();
    let service = service_fn(move |request: Request<B>| {
        let seen = own.clone();
        async move {
            let bytes = request.into_body().collect().await.unwrap().to_bytes();
            seen.lock().push(bytes);
            Ok::<_, Infallible>(answer(500, &[]))
        }
    });
    let backend = Backend::new("vendor", BackendConfig::new()).unwrap();
    let request = Request::put("/").body(body).unwrap();
    BackendLayer::new(&backend).layer(service).oneshot(request).await.unwrap();
    seen.lock().clone()
}

#[tokio::test(start_paused = true)]
async fn tower_copies_bodies_in_memory_and_sends_others_once_and_whole() {
    let full = || Full::new(Bytes::from("data"));
    assert_eq!(delivered(full()).await, ["data"; 3]);
    assert_eq!(delivered("data".to_owned()).await, ["data"; 3]);
    assert_eq!(delivered(full().map_err(BoxError::from).boxed_unsync()).await, ["data"; 3]);
    assert_eq!(delivered(Empty::<Bytes>::new()).await, [""; 3]);
    assert_eq!(delivered(Body::empty()).await, [""; 3]);
    assert_eq!(delivered(full().map_err(BoxError::from)).await, ["data"]);
    assert_eq!(delivered(Body::new(InTwo(vec!["ta", "da"]))).await, ["data"]);
}

/// A body that knows its size, and comes in pieces. The last is first.
struct InTwo(Vec<&'static str>);

impl HttpBody for InTwo {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: std::pin::Pin<&mut Self>,
        _: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Result<hyper::body::Frame<Bytes>, Infallible>>> {
        self.0.pop().map(|piece| Ok(hyper::body::Frame::data(piece.into()))).into()
    }

    fn size_hint(&self) -> hyper::body::SizeHint {
        hyper::body::SizeHint::with_exact(self.0.concat().len() as u64)
    }
}
