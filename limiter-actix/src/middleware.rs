//! The middleware, its service, and the translation between actix and the gate.

use std::future::{Ready, ready};
use std::marker::PhantomData;
use std::rc::Rc;
use std::task::{Context, Poll};

use actix_web::body::MessageBody;
use actix_web::dev::{Payload, Service, ServiceRequest, ServiceResponse, Transform};
use actix_web::http::StatusCode;
use actix_web::http::header::{HeaderName, HeaderValue};
use actix_web::{Error, HttpMessage, HttpResponse};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use limiter_core::adapter::{self, Adapter, Asker, BodyWatch, Field, Passage, Upload};
use limiter_core::{Gate, Reply, RequestView, header_name};

use crate::body::GateBody;
use crate::request::{Stub, View};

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
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody,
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
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody,
{
    type Response = ServiceResponse<GateBody<B>>;
    type Error = Error;
    type Future = Passage<Actix<S, B>>;

    #[inline]
    fn poll_ready(&self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.inner.poll_ready(cx)
    }

    #[inline]
    fn call(&self, request: ServiceRequest) -> Self::Future {
        adapter::serve(&self.gate, &mut self.inner.clone(), request)
    }
}

#[derive(Debug)]
pub struct Actix<S, B>(PhantomData<(S, B)>);

impl<S, B> Adapter for Actix<S, B>
where
    S: Service<ServiceRequest, Response = ServiceResponse<B>, Error = Error>,
    B: MessageBody,
{
    type Service = Rc<S>;
    type Request = ServiceRequest;
    type Future = S::Future;
    type Output = Result<ServiceResponse<GateBody<B>>, Error>;
    type Stub = Stub;

    #[inline]
    fn view(request: &ServiceRequest) -> impl RequestView {
        View(request)
    }

    fn stub(request: &ServiceRequest) -> Stub {
        Stub::of(request)
    }

    fn watch_upload(request: &mut ServiceRequest, start: impl FnOnce() -> Upload) {
        let mut payload = request.take_payload();
        if !matches!(payload, Payload::None) {
            let upload = start();
            let watched = stream::poll_fn(move |cx| {
                let polled = payload.poll_next_unpin(cx);
                upload.observe(&polled);
                polled
            });
            request.set_payload(Payload::Stream { payload: Box::pin(watched) });
        }
    }

    fn extend<T: Clone + Send + Sync + 'static>(
        request: &mut Self::Request,
        make: impl FnOnce(Option<T>) -> T,
    ) {
        let value = make(request.extensions_mut().remove());
        request.extensions_mut().insert(value);
    }

    fn detach(service: &mut Rc<S>) -> Rc<S> {
        service.clone()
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

    fn respond(
        asker: Asker<ServiceRequest, Stub, Self::Output>,
        status: u16,
        body: Bytes,
    ) -> Self::Output {
        let request = match asker {
            Asker::Request(request) => request.into_parts().0,
            Asker::Output(_, Ok(response)) => response.into_parts().0,
            Asker::Stub(stub) | Asker::Output(stub, Err(_)) => stub.into_request(),
        };
        let response = HttpResponse::with_body(status_code(status), GateBody::own(body));

        Ok(ServiceResponse::new(request, response))
    }

    fn mark(output: &mut Self::Output) {
        if let Ok(response) = output {
            response.response_mut().extensions_mut().insert(Own);
        }
    }

    fn is_marked(output: &Self::Output) -> bool {
        output.as_ref().is_ok_and(|response| response.response().extensions().contains::<Own>())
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
        values: [Bytes; N],
    ) {
        for (field, value) in fields.into_iter().zip(values) {
            let Ok(value) = HeaderValue::from_maybe_shared(value) else { continue };
            let name = header_name!(HeaderName, field);
            match output {
                Ok(response) => drop(response.headers_mut().insert(name, value)),
                Err(error) => error.add_response_mapper(move |mut response| {
                    if !response.headers().contains_key(&name) {
                        response.headers_mut().insert(name.clone(), value.clone());
                    }
                    response
                }),
            }
        }
    }

    fn append_header(output: &mut Self::Output, name: &str, value: Bytes) {
        if let Ok(response) = output {
            append(response.response_mut(), name, value);
        }
    }
}

/// Turns a [`Reply`], such as a refusal from [`Gate::limit`], into a response for a handler to return.
pub fn respond(reply: Reply) -> HttpResponse {
    let (status, headers, body) = reply.into_parts();
    let mut response = HttpResponse::with_body(status_code(status), body).map_into_boxed_body();
    response.extensions_mut().insert(Own);
    headers.into_iter().for_each(|(name, value)| append(&mut response, &name, value));
    response
}

fn status_code(status: u16) -> StatusCode {
    StatusCode::from_u16(status).unwrap_or(StatusCode::INTERNAL_SERVER_ERROR)
}

fn append<B>(response: &mut HttpResponse<B>, name: &str, value: Bytes) {
    if let (Ok(name), Ok(value)) =
        (HeaderName::try_from(name), HeaderValue::from_maybe_shared(value))
    {
        response.headers_mut().append(name, value);
    }
}

/// Marks a response as a gate's, for a breaker further out.
struct Own;
