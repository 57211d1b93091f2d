//! The layer, its service, and the translation between tower and the gate.

use std::marker::PhantomData;
use std::pin::Pin;
use std::sync::OnceLock;
use std::task::{Context, Poll};

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response};
use http_body::Body;
use limiter_core::adapter::{
    self, Adapter, BodyWatch, Field, FieldValue, GateFuture, ReplyTo, Ticker, Upload,
};
use limiter_core::{Gate, Reason, Refusal, Reply, RequestView, header_name, with_header_value};
use tower_layer::Layer;
use tower_service::Service;

use crate::body::GateBody;
use crate::extract::{Decisions, Usage};
use crate::replay::Replay;
use crate::request::View;
use crate::response::own_response;
use crate::upload;

/// Puts a [`Gate`] in front of a whole app, a nested router or one route.
///
/// It owns no state, so every copy enforces the same limits.
#[derive(Debug, Clone)]
pub struct GateLayer {
    gate: Gate,
}

impl GateLayer {
    /// A layer for `gate`.
    pub fn new(gate: &Gate) -> Self {
        Self { gate: gate.clone() }
    }
}

impl<S> Layer<S> for GateLayer {
    type Service = GateService<S>;

    fn layer(&self, inner: S) -> GateService<S> {
        GateService { gate: self.gate.clone(), inner }
    }
}

/// The service that [`GateLayer`] makes. A refusal is a response, never an error.
#[derive(Debug, Clone)]
pub struct GateService<S> {
    gate: Gate,
    inner: S,
}

/// The future of a [`GateService`] around `S`, for request bodies `In` and response bodies `Out`.
pub type ResponseFuture<S, In, Out> = GateFuture<Tower<S, In, Out>, Boxed<S, In, Out>>;

type Boxed<S, In, Out> = Pin<
    Box<
        dyn Future<Output = Result<Response<GateBody<Out>>, <S as Service<Request<In>>>::Error>>
            + Send,
    >,
>;

impl<S, In, Out> Service<Request<In>> for GateService<S>
where
    S: Service<Request<In>, Response = Response<Out>, Future: Send, Error: Send>
        + Clone
        + Send
        + 'static,
    In: Body + Send + 'static,
    Out: Body + Send + 'static,
{
    type Response = Response<GateBody<Out>>;
    type Error = S::Error;
    type Future = ResponseFuture<S, In, Out>;

    #[inline]
    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline(always)]
    fn call(&mut self, request: Request<In>) -> Self::Future {
        adapter::serve(&self.gate, &mut self.inner, request, |guarded| Box::pin(guarded.run()) as _)
    }
}

/// The [`Adapter`] for tower. It is never constructed.
#[derive(Debug)]
pub struct Tower<S, In, Out>(PhantomData<fn(S, In, Out)>);

impl<S, In, Out> Adapter for Tower<S, In, Out>
where
    S: Service<Request<In>, Response = Response<Out>> + Clone,
    In: Body + Send + 'static,
    Out: Body,
{
    type Service = S;
    type Request = Request<In>;
    type Future = S::Future;
    type Output = Result<Response<GateBody<Out>>, S::Error>;
    type Stub = Method;
    type Body = Replay;
    type Usage = Usage;
    type Decisions = Decisions;

    #[inline]
    fn view(request: &Request<In>) -> impl RequestView {
        View(request)
    }

    #[inline]
    fn hand_over(request: &mut Request<In>, upload: impl FnOnce() -> Option<Upload>) -> Method {
        if !request.body().is_end_stream()
            && let Some(upload) = upload()
        {
            upload::watch(request, upload);
        }
        request.method().clone()
    }

    fn extend<T: Clone + Send + Sync + 'static>(
        request: &mut Self::Request,
        make: impl FnOnce(Option<T>) -> T,
    ) {
        let value = make(request.extensions_mut().remove());
        request.extensions_mut().insert(value);
    }

    fn take_body(request: &mut Request<In>) -> Option<Replay> {
        Replay::take(request.body_mut())
    }

    fn poll_body(body: &mut Replay, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, ()>>> {
        body.poll_data(cx)
    }

    fn put_back(request: &mut Request<In>, read: Vec<Bytes>, rest: Replay) {
        rest.put_back(read, request.body_mut());
    }

    fn poll_ready(service: &mut S, cx: &mut Context<'_>) -> Poll<Result<(), Self::Output>> {
        service.poll_ready(cx).map_err(Err)
    }

    #[inline]
    fn call(service: &mut S, request: Request<In>) -> S::Future {
        service.call(request)
    }

    #[inline]
    fn output(result: Result<Response<Out>, S::Error>) -> Self::Output {
        result.map(|response| response.map(GateBody::inner))
    }

    fn spawn(ticker: Ticker) {
        tokio::spawn(ticker);
    }

    #[inline]
    fn respond(reply_to: ReplyTo<Self>, reply: Reply) -> Self::Output {
        let mut response = own_response(reply);
        let is_head = match reply_to {
            ReplyTo::Request(request) => {
                let is_head = request.method() == Method::HEAD;
                upload::discard(request, response.headers_mut());
                is_head
            }
            ReplyTo::Stub(method) | ReplyTo::Output(method, _) => method == Method::HEAD,
        };
        // Over HTTP/2, hyper would send a body in answer to HEAD, which is a protocol error.
        if is_head {
            let length = std::mem::take(response.body_mut()).own_length();
            drop(response.headers_mut().try_insert(CONTENT_LENGTH, length.into()));
        }
        Ok(response)
    }

    fn reason(output: &Self::Output) -> Option<Reason> {
        output.as_ref().ok()?.extensions().get().map(Refusal::reason)
    }

    #[inline]
    fn status(output: &Self::Output) -> Option<u16> {
        output.as_ref().ok().map(|response| response.status().as_u16())
    }

    #[inline]
    fn headers(output: &Self::Output) -> impl Iterator<Item = (&str, &[u8])> {
        let headers = output.iter().flat_map(|response| response.headers().iter());
        headers.map(|(name, value)| (name.as_str(), value.as_bytes()))
    }

    fn watch_body(output: Self::Output, watch: BodyWatch) -> Self::Output {
        output.map(|response| response.map(|body| body.watched(watch)))
    }

    #[inline(always)]
    fn set_headers<const N: usize>(
        output: &mut Self::Output,
        fields: [Field; N],
        values: [FieldValue; N],
    ) {
        let Ok(response) = output else { return };
        let headers = response.headers_mut();

        if N > 1
            && headers.is_empty()
            && let Some(blank) = blank_headers(fields)
        {
            *headers = blank.clone();
            for (place, value) in headers.values_mut().zip(values) {
                with_header_value!(value as HeaderValue => *place = value);
            }
            return;
        }
        for (field, value) in fields.into_iter().zip(values) {
            let name = header_name!(HeaderName, field);
            // Inserting fails only in a map that is at its limit of 32,768 headers.
            with_header_value!(value as HeaderValue => drop(headers.try_insert(name, value)));
        }
    }
}

/// A map that has these headers already, to copy: hashing their names is most of the cost of adding
/// them. `None` unless it iterates in their order, which `http` does but does not promise.
#[inline(always)]
fn blank_headers<const N: usize>(fields: [Field; N]) -> Option<&'static HeaderMap> {
    static BLANKS: [OnceLock<Option<HeaderMap>>; 128] = [const { OnceLock::new() }; 128];
    let make = || {
        let blank = |field| (header_name!(HeaderName, field), HeaderValue::from_static(""));
        let map: HeaderMap = fields.map(blank).into_iter().collect();
        map.iter().map(|(name, _)| name.as_str()).eq(fields.map(Field::name)).then_some(map)
    };
    BLANKS
        .get(fields.iter().fold(0, |set, field| set | 1 << *field as usize))?
        .get_or_init(make)
        .as_ref()
}
