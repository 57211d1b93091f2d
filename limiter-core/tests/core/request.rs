//! The least of a web framework. Unlike a real one, it lets any bytes reach the gate.

use std::any::Any;
use std::future::{Ready, ready};
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::FutureExt;
use limiter_core::adapter::{
    Adapter, BodyWatch, Field, FieldValue, ReplyTo, Ticker, Upload, serve,
};
use limiter_core::{Decisions, Gate, Identity, Peer, Reason, Reply, RequestView, Usage};

/// From the peer 10.0.0.1.
pub(super) struct Request {
    pub(super) path: String,
    query: Option<String>,
    headers: Vec<(&'static str, Vec<u8>)>,
}

pub(super) struct Response {
    pub(super) status: u16,
    pub(super) remaining: Option<u64>,
}

impl Request {
    pub(super) fn get(target: &str) -> Self {
        let (path, query) = target.split_once('?').map_or((target, None), |(p, q)| (p, Some(q)));
        Self { path: path.into(), query: query.map(Into::into), headers: Vec::new() }
    }

    pub(super) fn header(mut self, name: &'static str, value: impl Into<Vec<u8>>) -> Self {
        self.headers.push((name, value.into()));
        self
    }

    /// To a handler that answers 200.
    pub(super) fn send(self, gate: &Gate) -> Response {
        serve::<Bare, _>(gate, &mut (), self, |guarded| guarded.run())
            .now_or_never()
            .expect("nothing makes it wait")
    }
}

impl RequestView for &Request {
    fn method(&self) -> &str {
        "GET"
    }
    fn authority(&self) -> Option<&str> {
        None
    }
    fn path(&self) -> &str {
        &self.path
    }
    fn query(&self) -> Option<&str> {
        self.query.as_deref()
    }
    fn peer(&self) -> Option<Peer> {
        Some(Peer::Ip([10, 0, 0, 1].into()))
    }
    fn headers<'a>(&'a self, visit: &mut dyn FnMut(&'a str, &'a [u8])) {
        self.headers.iter().for_each(|(name, value)| visit(name, value));
    }
    fn identity(&self) -> Option<Identity> {
        None
    }
    fn extensions(&self, _: &mut dyn FnMut(&dyn Any)) {}
}

struct Bare;

impl Adapter for Bare {
    type Service = ();
    type Request = Request;
    type Future = Ready<Response>;
    type Output = Response;
    type Stub = ();
    type Body = ();
    type Usage = Usage;
    type Decisions = Decisions;

    fn view(request: &Request) -> impl RequestView {
        request
    }
    fn hand_over(_: &mut Request, _: impl FnOnce() -> Option<Upload>) {}
    fn extend<T: Clone + Send + Sync + 'static>(_: &mut Request, _: impl FnOnce(Option<T>) -> T) {}

    fn take_body(_: &mut Request) -> Option<()> {
        Some(())
    }
    fn poll_body((): &mut (), _: &mut Context<'_>) -> Poll<Option<Result<Bytes, ()>>> {
        Poll::Ready(None)
    }
    fn put_back(_: &mut Request, _: Vec<Bytes>, (): ()) {}

    fn spawn(_: Ticker) {}

    fn poll_ready((): &mut (), _: &mut Context<'_>) -> Poll<Result<(), Response>> {
        Poll::Ready(Ok(()))
    }
    fn call((): &mut (), _: Request) -> Ready<Response> {
        ready(Response { status: 200, remaining: None })
    }
    fn output(response: Response) -> Response {
        response
    }
    fn respond(_: ReplyTo<Self>, reply: Reply) -> Response {
        Response { status: reply.status(), remaining: None }
    }

    fn reason(_: &Response) -> Option<Reason> {
        None
    }
    fn status(response: &Response) -> Option<u16> {
        Some(response.status)
    }
    fn headers(_: &Response) -> impl Iterator<Item = (&str, &[u8])> {
        std::iter::empty()
    }
    fn watch_body(response: Response, _: BodyWatch) -> Response {
        response
    }
    fn set_headers<const N: usize>(
        response: &mut Response,
        fields: [Field; N],
        values: [FieldValue; N],
    ) {
        if let Some(at) = fields.iter().position(|field| *field == Field::Remaining) {
            let FieldValue::Number(remaining) = values[at] else { panic!("it is a number") };
            response.remaining = Some(remaining);
        }
    }
}
