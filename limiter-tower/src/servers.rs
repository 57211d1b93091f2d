//! Where axum and tonic keep what the gate needs. Without its cargo feature, a server has nothing.

use std::any::Any;
use std::net::SocketAddr;

use http::{Extensions, Uri};
use limiter_core::Peer;

use crate::watched::UploadWatch;

pub(crate) trait Server {
    /// The whole URI, if a nested router has shortened the request's.
    #[inline]
    fn original_uri(_: &Extensions) -> Option<&Uri> {
        None
    }

    /// The TCP peer, where the server usually keeps it.
    #[inline]
    fn socket(_: &Extensions) -> Option<&SocketAddr> {
        None
    }

    /// Any peer that [`Self::socket`] does not find.
    fn peer(_: &Extensions) -> Option<Peer> {
        None
    }

    /// Whether `body` is of this server's type.
    fn owns(_body: &dyn Any) -> bool {
        false
    }

    /// Has a body of this server's type report to `progress`, and otherwise hands that back.
    fn watch(_body: &mut dyn Any, progress: UploadWatch) -> Option<UploadWatch> {
        Some(progress)
    }
}

pub(crate) struct Axum;
pub(crate) struct Tonic;

#[cfg(not(feature = "axum"))]
impl Server for Axum {}

#[cfg(feature = "axum")]
impl Server for Axum {
    #[inline]
    fn original_uri(extensions: &Extensions) -> Option<&Uri> {
        extensions.get::<axum::extract::OriginalUri>().map(|original| &original.0)
    }

    #[inline(always)]
    fn socket(extensions: &Extensions) -> Option<&SocketAddr> {
        extensions.get::<axum::extract::ConnectInfo<SocketAddr>>().map(|info| &info.0)
    }

    fn peer(extensions: &Extensions) -> Option<Peer> {
        use axum::extract::connect_info;
        #[cfg(unix)]
        if extensions.get::<connect_info::ConnectInfo<tokio::net::unix::SocketAddr>>().is_some() {
            return Some(Peer::Unix);
        }
        extensions
            .get::<connect_info::MockConnectInfo<SocketAddr>>()
            .map(|mock| Peer::Ip(mock.0.ip()))
    }

    fn watch(body: &mut dyn Any, progress: UploadWatch) -> Option<UploadWatch> {
        let Some(body) = body.downcast_mut::<axum::body::Body>() else { return Some(progress) };
        *body = axum::body::Body::new(progress.of(body));
        None
    }
}

#[cfg(not(feature = "tonic"))]
impl Server for Tonic {}

#[cfg(feature = "tonic")]
impl Server for Tonic {
    fn peer(extensions: &Extensions) -> Option<Peer> {
        use tonic::transport::server;
        #[cfg(unix)]
        if extensions.get::<server::UdsConnectInfo>().is_some() {
            return Some(Peer::Unix);
        }
        Some(Peer::Ip(extensions.get::<server::TcpConnectInfo>()?.remote_addr()?.ip()))
    }

    fn owns(body: &dyn Any) -> bool {
        body.is::<tonic::body::Body>()
    }

    fn watch(body: &mut dyn Any, progress: UploadWatch) -> Option<UploadWatch> {
        let Some(body) = body.downcast_mut::<tonic::body::Body>() else { return Some(progress) };
        *body = tonic::body::Body::new(progress.of(body));
        None
    }
}
