//! An actix request as the gate sees it.

use std::any::Any;
use std::cell::RefCell;
use std::net::SocketAddr;
use std::rc::Rc;

use actix_web::dev::{Extensions, Payload, ServiceRequest};
use actix_web::http::header::{HeaderValue, ORIGIN};
use actix_web::http::{Method, Uri};
use actix_web::test::TestRequest;
use actix_web::{HttpMessage, HttpRequest};
use limiter_core::{Identity, Peer, RequestView};

pub(crate) struct View<'a>(pub(crate) &'a HttpRequest);

impl RequestView for View<'_> {
    #[inline]
    fn method(&self) -> &str {
        self.0.method().as_str()
    }

    #[inline]
    fn path(&self) -> &str {
        self.0.path()
    }

    fn query(&self) -> Option<&str> {
        self.0.uri().query()
    }

    /// Actix has an address for every socket but a Unix one.
    #[inline]
    fn peer(&self) -> Option<Peer> {
        Some(self.0.peer_addr().map_or(Peer::Unix, |peer| Peer::Ip(peer.ip())))
    }

    fn can_carry_grpc(&self) -> bool {
        self.0.version() >= actix_web::http::Version::HTTP_2
    }

    fn authority(&self) -> Option<&str> {
        self.0.uri().authority().map(|authority| authority.as_str())
    }

    #[inline]
    fn headers<'a>(&'a self, visit: &mut dyn FnMut(&'a str, &'a [u8])) {
        self.0.headers().iter().for_each(|(name, line)| visit(name.as_str(), line.as_bytes()));
    }

    fn identity(&self) -> Option<Identity> {
        self.0.extensions().get().cloned()
    }

    fn extensions(&self, visit: &mut dyn FnMut(&dyn Any)) {
        visit(&*self.0.extensions());
    }
}

/// Reads one of the request's extensions from inside a hook.
///
/// ```
/// use limiter_actix::{Gate, extension};
///
/// #[derive(Clone)]
/// struct Tenant(String);
///
/// let builder = Gate::builder().key_fn("tenant", |request| Some(extension::<Tenant>(request)?.0));
/// ```
pub fn extension<T: Clone + 'static>(request: &dyn RequestView) -> Option<T> {
    let mut found = None;
    request.extensions(&mut |map| found = map.downcast_ref().and_then(Extensions::get).cloned());
    found
}

/// A response needs its request, which a timeout drops with the handler, and which cannot be cloned
/// before routing. This keeps what outer middleware such as CORS and loggers read from it.
#[allow(missing_debug_implementations, reason = "a payload has none")]
pub struct Stub {
    method: Method,
    uri: Uri,
    peer: Option<SocketAddr>,
    origin: Option<HeaderValue>,
    /// The body, if the handler reads it through the gate.
    pub(crate) payload: Option<Rc<RefCell<Payload>>>,
}

impl Stub {
    pub(crate) fn of(request: &ServiceRequest) -> Self {
        Self {
            method: request.method().clone(),
            uri: request.uri().clone(),
            peer: request.peer_addr(),
            origin: request.headers().get(ORIGIN).cloned(),
            payload: None,
        }
    }

    /// What is left of the body, unless the handler has passed that on.
    pub(crate) fn unread(&mut self) -> Payload {
        self.payload.take().and_then(Rc::into_inner).map_or(Payload::None, RefCell::into_inner)
    }

    /// A stand-in for the request. `TestRequest` is the only public way to make one.
    pub(crate) fn into_request(self) -> HttpRequest {
        let mut request = TestRequest::default().to_srv_request();
        let head = request.head_mut();
        (head.method, head.uri, head.peer_addr) = (self.method, self.uri, self.peer);
        if let Some(origin) = self.origin {
            head.headers.insert(ORIGIN, origin);
        }
        request.into_parts().0
    }
}
