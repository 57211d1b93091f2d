//! The middleware, its service, and the translation between actix and the gate.

use std::cell::RefCell;
use std::future::{Ready, ready};
use std::marker::PhantomData;
use std::rc::Rc;
use std::task::{Context, Poll};

use actix_web::body::MessageBody;
use actix_web::dev::{Payload, Service, ServiceRequest, ServiceResponse, Transform};
use actix_web::error::PayloadError;
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::{Error, HttpMessage};
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{StreamExt, stream};
use limiter_core::adapter::{
    self, Adapter, BodyWatch, Field, FieldValue, GateFuture, ReplyTo, Ticker, Upload,
};
use limiter_core::{Gate, Reason, Refusal, Reply, RequestView, header_name, with_header_value};

use crate::body::GateBody;
use crate::extract::{Decisions, Rejection, Usage};
use crate::request::{Stub, View};
use crate::response::own_response;
use crate::upload;

/// Puts a [`Gate`] in front of a whole app, a scope or one resource.
///
/// It owns no state, so every worker enforces the same limits.
#[derive(Debug, Clone)]
pub struct GateMiddleware {
    gate: Gate,
}

impl GateMiddleware {
    /// Middleware for `gate`, which should be built outside the closure of `HttpServer::new`.
    pub fn new(gate: &Gate) -> Self {
        Self { gate: gate.clone() }
    }
}

impl<S, B> Transform<S, ServiceRequest> for GateMiddleware
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<GateBody<B>>;
    type Error = Error;
    type Transform = GateService<S>;
    type InitError = ();
    type Future = Ready<Result<GateService<S>, ()>>;

    fn new_transform(&self, inner: S) -> Self::Future {
        adapter::start_worker(&self.gate);
        ready(Ok(GateService { gate: self.gate.clone(), inner: Rc::new(inner) }))
    }
}

/// The service that [`GateMiddleware`] makes. A refusal is a response, never an error.
#[derive(Debug)]
pub struct GateService<S> {
    gate: Gate,
    inner: Rc<S>,
}

impl<S, B> Service<ServiceRequest> for GateService<S>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Response = ServiceResponse<GateBody<B>>;
    type Error = Error;
    type Future = GateFuture<Actix<S, B>, LocalBoxFuture<'static, Result<Self::Response, Error>>>;

    #[inline]
    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&self, request: ServiceRequest) -> Self::Future {
        adapter::serve(&self.gate, &mut self.inner.clone(), request, |guarded| {
            Box::pin(guarded.run()) as _
        })
    }
}

/// The [`Adapter`] for actix. It is never constructed.
#[derive(Debug)]
pub struct Actix<S, B>(PhantomData<(S, B)>);

impl<S, B> Adapter for Actix<S, B>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error> + 'static,
    B: MessageBody + 'static,
{
    type Service = Rc<S>;
    type Request = ServiceRequest;
    type Future = S::Future;
    type Output = Result<ServiceResponse<GateBody<B>>, Error>;
    type Stub = Stub;
    type Body = (Payload, Option<PayloadError>);
    type Usage = Usage;
    type Decisions = Decisions;

    #[inline]
    fn view(request: &ServiceRequest) -> impl RequestView {
        View(request.request())
    }

    fn hand_over(request: &mut ServiceRequest, upload: impl FnOnce() -> Option<Upload>) -> Stub {
        let mut stub = Stub::of(request);
        let payload = request.parts_mut().1;
        if !matches!(payload, Payload::None)
            && let Some(upload) = upload()
        {
            let shared = stub.payload.insert(Rc::new(RefCell::new(payload.take())));
            *payload = upload::watched(shared.clone(), upload);
        }
        stub
    }

    fn extend<T: Clone + Send + Sync + 'static>(
        request: &mut Self::Request,
        make: impl FnOnce(Option<T>) -> T,
    ) {
        let value = make(request.extensions_mut().remove());
        request.extensions_mut().insert(value);
    }

    fn take_body(request: &mut ServiceRequest) -> Option<Self::Body> {
        Some((request.take_payload(), None))
    }

    fn poll_body(body: &mut Self::Body, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, ()>>> {
        let polled = body.0.poll_next_unpin(cx);
        // An outer middleware's stream must not be polled past its end.
        if matches!(polled, Poll::Ready(None)) {
            body.0 = Payload::None;
        }
        polled.map_err(|error| body.1 = Some(error))
    }

    fn put_back(request: &mut ServiceRequest, read: Vec<Bytes>, (rest, error): Self::Body) {
        let read = stream::iter(read.into_iter().map(Ok).chain(error.map(Err)));
        request.set_payload(Payload::Stream { payload: Box::pin(read.chain(rest)) });
    }

    /// Actix asks for readiness once per connection, not per request.
    fn poll_ready(_: &mut Rc<S>, _: &mut Context<'_>) -> Poll<Result<(), Self::Output>> {
        Poll::Ready(Ok(()))
    }

    #[inline]
    fn call(service: &mut Rc<S>, request: ServiceRequest) -> S::Future {
        S::call(service, request)
    }

    #[inline]
    fn output(result: Result<ServiceResponse<B>, Error>) -> Self::Output {
        result.map(|response| response.map_body(|_, body| GateBody::inner(body)))
    }

    /// A worker's handlers run in a `LocalSet`. As they are not `Send`, any task that runs one is in
    /// it; a test may call the service outside a task.
    fn spawn(ticker: Ticker) {
        match tokio::task::try_id() {
            Some(_) => tokio::task::spawn_local(ticker),
            None => tokio::spawn(ticker),
        };
    }

    fn respond(reply_to: ReplyTo<Self>, reply: Reply) -> Self::Output {
        let (request, unread) = match reply_to {
            ReplyTo::Request(request) => request.into_parts(),
            ReplyTo::Output(mut stub, Ok(response)) => (response.into_parts().0, stub.unread()),
            ReplyTo::Stub(mut stub) | ReplyTo::Output(mut stub, Err(_)) => {
                let unread = stub.unread();
                (stub.into_request(), unread)
            }
        };
        let draining = upload::drain(&request, unread);
        Ok(ServiceResponse::new(
            request,
            own_response(reply, |bytes| GateBody::own(bytes, draining)),
        ))
    }

    fn reason(output: &Self::Output) -> Option<Reason> {
        match output {
            Ok(response) => response.response().extensions().get().map(Refusal::reason),
            Err(error) => error.as_error::<Rejection>()?.reply().refusal().map(Refusal::reason),
        }
    }

    #[inline]
    fn status(output: &Self::Output) -> Option<u16> {
        Some(match output {
            Ok(response) => response.status().as_u16(),
            Err(error) => error.as_response_error().status_code().as_u16(),
        })
    }

    #[inline]
    fn headers(output: &Self::Output) -> impl Iterator<Item = (&str, &[u8])> {
        let headers = output.iter().flat_map(|response| response.headers().iter());
        headers.map(|(name, value)| (name.as_str(), value.as_bytes()))
    }

    fn watch_body(output: Self::Output, watch: BodyWatch) -> Self::Output {
        output.map(|response| response.map_body(|_, body| body.watched(watch)))
    }

    #[inline(always)]
    fn set_headers<const N: usize>(
        output: &mut Self::Output,
        fields: [Field; N],
        values: [FieldValue; N],
    ) {
        for (field, value) in fields.into_iter().zip(values) {
            let name = header_name!(HeaderName, field);
            with_header_value!(value as HeaderValue => match output {
                Ok(response) => drop(response.headers_mut().insert(name, value)),
                Err(error) => add_to_error(error, name, value),
            });
        }
    }
}

/// Sets a header of the response that `error` will become, unless that has it already.
#[cold]
fn add_to_error(error: &mut Error, name: HeaderName, value: HeaderValue) {
    error.add_response_mapper(move |mut response| {
        if !response.headers().contains_key(&name) {
            response.headers_mut().insert(name.clone(), value.clone());
        }
        response
    });
}
