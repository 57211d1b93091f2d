//! An `http::Request` as the gate sees it.

use std::any::Any;
use std::net::SocketAddr;

use http::{Extensions, Request};
use limiter_core::{Identity, Peer, RequestView};

pub(crate) struct View<'a, B>(pub(crate) &'a Request<B>);

impl<B: 'static> RequestView for View<'_, B> {
    #[inline]
    fn method(&self) -> &str {
        self.0.method().as_str()
    }

    #[inline]
    fn path(&self) -> &str {
        #[cfg(feature = "axum")]
        if let Some(original) = self.0.extensions().get::<axum::extract::OriginalUri>() {
            return original.path();
        }
        self.0.uri().path()
    }

    fn query(&self) -> Option<&str> {
        self.0.uri().query()
    }

    #[inline]
    fn peer(&self) -> Option<Peer> {
        let extensions = self.0.extensions();
        #[cfg(feature = "axum")]
        if let Some(info) = extensions.get::<axum::extract::ConnectInfo<SocketAddr>>() {
            return Some(Peer::Ip(info.ip()));
        }
        other_peer(extensions)
    }

    fn can_carry_grpc(&self) -> bool {
        // A call that tonic-web has translated keeps its version, and gains this header.
        #[cfg(feature = "tonic")]
        if (self.0.body() as &dyn Any).is::<tonic::body::Body>()
            && self.header("te") == Some("trailers")
        {
            return true;
        }
        self.0.version() >= http::Version::HTTP_2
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

fn other_peer(extensions: &Extensions) -> Option<Peer> {
    #[cfg(feature = "axum")]
    {
        use axum::extract::connect_info::MockConnectInfo;
        if let Some(MockConnectInfo(mock)) = extensions.get::<MockConnectInfo<SocketAddr>>() {
            return Some(Peer::Ip(mock.ip()));
        }
        #[cfg(unix)]
        if extensions.get::<axum::extract::ConnectInfo<tokio::net::unix::SocketAddr>>().is_some() {
            return Some(Peer::Unix);
        }
    }
    #[cfg(feature = "tonic")]
    {
        use tonic::transport::server;
        if let Some(info) = extensions.get::<server::TcpConnectInfo>() {
            return info.remote_addr().map(|socket| Peer::Ip(socket.ip()));
        }
        #[cfg(unix)]
        if extensions.get::<server::UdsConnectInfo>().is_some() {
            return Some(Peer::Unix);
        }
    }
    let socket = || extensions.get::<SocketAddr>().map(|socket| Peer::Ip(socket.ip()));
    extensions.get().copied().or_else(socket)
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
