//! An `http::Request` as the gate sees it.

use std::any::Any;
use std::net::SocketAddr;

use http::{Extensions, Request};
use limiter_core::{Identity, Peer, RequestView};

use crate::servers::{Axum, Server, Tonic};

pub(crate) struct View<'a, B>(pub(crate) &'a Request<B>);

impl<B: 'static> RequestView for View<'_, B> {
    #[inline]
    fn method(&self) -> &str {
        self.0.method().as_str()
    }

    #[inline]
    fn path(&self) -> &str {
        Axum::original_uri(self.0.extensions()).unwrap_or(self.0.uri()).path()
    }

    fn query(&self) -> Option<&str> {
        self.0.uri().query()
    }

    #[inline(always)]
    fn peer(&self) -> Option<Peer> {
        peer(self.0.extensions())
    }

    fn can_carry_grpc(&self) -> bool {
        // A call that tonic-web has translated keeps its version, and gains this header.
        self.0.version() >= http::Version::HTTP_2
            || (Tonic::owns(self.0.body()) && self.header("te") == Some("trailers"))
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
        visit(self.0.extensions());
    }
}

#[inline(always)]
pub(crate) fn peer(extensions: &Extensions) -> Option<Peer> {
    // The branches meet at a reference. If they met at a `Peer`, that would be written to the stack in
    // pieces and read back whole, which stalls the CPU.
    let other;
    let socket = match Axum::socket(extensions) {
        Some(socket) => socket,
        None => {
            let Peer::Ip(address) = other_peer(extensions)? else { return Some(Peer::Unix) };
            other = SocketAddr::new(address, 0);
            &other
        }
    };
    Some(Peer::Ip(socket.ip()))
}

#[inline(never)]
fn other_peer(extensions: &Extensions) -> Option<Peer> {
    let socket = || extensions.get::<SocketAddr>().map(|socket| Peer::Ip(socket.ip()));
    let own = || extensions.get().copied().or_else(socket);
    Axum::peer(extensions).or_else(|| Tonic::peer(extensions)).or_else(own)
}

/// Reads one of the request's extensions from inside a hook.
///
/// ```
/// use limiter_tower::{Gate, extension};
///
/// #[derive(Clone)]
/// struct Tenant(String);
///
/// let builder = Gate::builder().key_fn("tenant", |request| Some(extension::<Tenant>(request)?.0));
/// ```
pub fn extension<T: Clone + Send + Sync + 'static>(request: &dyn RequestView) -> Option<T> {
    let mut found = None;
    request.extensions(&mut |map| found = map.downcast_ref().and_then(Extensions::get).cloned());
    found
}
