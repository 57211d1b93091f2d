//! A vendor that answers as it is told, and a client of either kind behind a backend.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{Body, Bytes};
use axum::extract::Request;
use axum::http::request::{Builder, Parts};
use axum::response::Response;
use futures_util::stream;
use http_body_util::BodyExt;
use hyper_util::rt::TokioExecutor;
use limiter_tower::{Backend, BackendLayer, BackendMiddleware, CallError, Gate, Reason};
use parking_lot::Mutex;
use tokio::net::TcpListener;
use tower::{Layer, ServiceExt};

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);

/// The next answers of a vendor, which says 200 when it has none, and the requests that it has had.
#[derive(Default)]
pub(crate) struct Script {
    answers: VecDeque<Response>,
    pub(crate) requests: Vec<(Parts, Bytes)>,
}

pub(crate) struct Rig {
    kind: Kind,
    pub(crate) url: String,
    pub(crate) backend: Backend,
    pub(crate) script: Arc<Mutex<Script>>,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Kind {
    Tower,
    Reqwest,
}

pub(crate) const BOTH: [Kind; 2] = [Kind::Tower, Kind::Reqwest];

pub(crate) enum Payload {
    Text(&'static str),
    Stream(&'static str),
    /// A stream that ends in an error.
    Broken,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Failure {
    Refused(Reason),
    NoAnswer,
}

/// The status at which the vendor cuts the connection instead of answering.
pub(crate) const HANG_UP: u16 = 999;

pub(crate) fn answer(status: u16, headers: &[(&str, &str)]) -> Response {
    let head = Response::builder().status(status);
    headers
        .iter()
        .fold(head, |head, (name, value)| head.header(*name, *value))
        .body("said".into())
        .unwrap()
}

impl Rig {
    /// `settings` are lines of the backend's table.
    pub(crate) async fn new(kind: Kind, settings: &str) -> Self {
        let rules = format!("[backends.vendor]\nretry.backoff = '1ms'\n{settings}");
        let backend = Gate::from_toml(&rules).unwrap().backend("vendor").unwrap();
        let (listener, script) =
            (TcpListener::bind("127.0.0.1:0").await.unwrap(), Arc::<Mutex<Script>>::default());
        let (url, own) =
            (format!("http://{}/v1?q=1", listener.local_addr().unwrap()), script.clone());
        let vendor = Router::new().fallback(async move |request: Request| {
            let (head, body) = request.into_parts();
            let body = body.collect().await.unwrap_or_default().to_bytes();
            let mut script = own.lock();
            script.requests.push((head, body));
            let response = script.answers.pop_front().unwrap_or_else(|| answer(200, &[]));
            if response.status() == HANG_UP {
                std::panic::resume_unwind(Box::new(()));
            }
            response
        });
        tokio::spawn(axum::serve(listener, vendor).into_future());
        Self { kind, url, backend, script }
    }

    /// Replaces the vendor's next answers, and forgets its requests.
    pub(crate) fn will_answer(&self, answers: impl IntoIterator<Item = Response>) {
        *self.script.lock() =
            Script { answers: answers.into_iter().collect(), requests: Vec::new() };
    }

    pub(crate) fn will_say<const N: usize>(&self, statuses: [u16; N]) {
        self.will_answer(statuses.map(|status| answer(status, &[])));
    }

    pub(crate) fn calls(&self) -> usize {
        self.script.lock().requests.len()
    }

    pub(crate) async fn get(&self) -> Result<u16, Failure> {
        self.status(Request::get("/"), Payload::Text("")).await
    }

    pub(crate) async fn status(&self, head: Builder, payload: Payload) -> Result<u16, Failure> {
        Ok(self.send(head, payload).await?.status().as_u16())
    }

    pub(crate) async fn send(&self, head: Builder, payload: Payload) -> Result<Response, Failure> {
        let head = head.uri(&self.url);
        let chunks = |text: Option<_>| stream::iter([text.ok_or(io::Error::other("broken"))]);
        match self.kind {
            Kind::Tower => {
                let body = match payload {
                    Payload::Text(text) => Body::from(text),
                    Payload::Stream(text) => Body::from_stream(chunks(Some(text))),
                    Payload::Broken => Body::from_stream(chunks(None)),
                };
                let client =
                    hyper_util::client::legacy::Client::builder(TokioExecutor::new()).build_http();
                let client = BackendLayer::new(&self.backend).layer(client);
                match client.oneshot(head.body(body).unwrap()).await {
                    Ok(response) => Ok(response.map(Body::new)),
                    Err(CallError::Refused(refusal)) => Err(Failure::Refused(refusal.reason())),
                    Err(CallError::Failed(_)) => Err(Failure::NoAnswer),
                }
            }
            Kind::Reqwest => {
                let body = match payload {
                    Payload::Text(text) => reqwest::Body::from(text),
                    Payload::Stream(text) => reqwest::Body::wrap_stream(chunks(Some(text))),
                    Payload::Broken => reqwest::Body::wrap_stream(chunks(None)),
                };
                let client = reqwest::Client::builder().no_proxy().build().unwrap();
                let client = reqwest_middleware::ClientBuilder::new(client);
                let client =
                    client.with(limiter_actix::BackendMiddleware::new(&self.backend)).build();
                let mut extensions = head.extensions_ref().unwrap().clone();
                let request = head.body(body).unwrap().try_into().unwrap();
                let response = client
                    .execute_with_extensions(request, &mut extensions)
                    .await
                    .map_err(|error| {
                        BackendMiddleware::refusal(&error)
                            .map_or(Failure::NoAnswer, |own| Failure::Refused(own.reason()))
                    })?;
                assert_eq!(response.url().as_str(), self.url);
                Ok(Response::<reqwest::Body>::from(response).map(Body::new))
            }
        }
    }
}
