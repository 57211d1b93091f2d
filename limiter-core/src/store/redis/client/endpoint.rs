//! A server, and how to open a connection to it.

use std::time::Duration;
use std::{fmt, io};

use redis::ConnectionAddr;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;

use super::connection::Connection;
use super::error::{StoreError, StoreErrorKind};
use super::login::Login;
use super::tls::Tls;

/// The silence after which TCP asks whether the server is still there, and the time between its tries. This
/// keeps a NAT from forgetting an idle connection, and finds one that it has forgotten.
const KEEPALIVE: Duration = Duration::from_secs(15);

#[derive(Clone, PartialEq)]
pub(crate) struct Endpoint {
    pub(crate) address: ConnectionAddr,
    pub(crate) login: Login,
    pub(crate) role: Role,
    pub(crate) tls: Option<Tls>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    /// It has all keys, or acts as if it had.
    Standalone,
    ClusterMaster,
    /// A sentinel or a cluster's seed, which is only asked who the masters are.
    Seed,
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

impl Endpoint {
    pub(crate) fn in_cluster(&self) -> bool {
        self.role == Role::ClusterMaster
    }

    pub(super) async fn connect(&self) -> Result<Connection, StoreError> {
        let log_in = |login, relogin| async move {
            let socket = self.open().await.map_err(|error| self.unreachable(error))?;
            Connection::log_in(socket, &login, relogin).await
        };
        self.login.dial(log_in).await
    }

    async fn open(&self) -> io::Result<Box<dyn Socket>> {
        match &self.address {
            ConnectionAddr::Tcp(host, port) => {
                let socket = open_tcp(host, *port).await?;
                if let Some(tls) = &self.tls {
                    return Ok(Box::new(tls.secure(host, socket).await?));
                }
                Ok(Box::new(socket))
            }
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => {
                Ok(Box::new(tokio::net::UnixStream::connect(path).await?))
            }
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    fn unreachable(&self, cause: impl fmt::Display) -> StoreError {
        StoreError::new(StoreErrorKind::Unreachable, format_args!("{}: {cause}", self.address))
    }

    /// `cause` says what the server does, and the fix.
    pub(super) fn unsupported(&self, cause: &str) -> StoreError {
        StoreError::new(StoreErrorKind::Unsupported, format_args!("{} {cause}", self.address))
    }

    pub(super) fn timed_out(&self) -> StoreError {
        StoreError::new(StoreErrorKind::Timeout, &self.address)
    }

    pub(super) fn disconnected(&self) -> StoreError {
        StoreError::new(StoreErrorKind::Disconnected, &self.address)
    }
}

async fn open_tcp(host: &str, port: u16) -> io::Result<TcpStream> {
    let socket = TcpStream::connect((host, port)).await?;
    socket.set_nodelay(true)?;
    let keepalive = TcpKeepalive::new().with_time(KEEPALIVE).with_interval(KEEPALIVE);
    SockRef::from(&socket).set_tcp_keepalive(&keepalive)?;
    Ok(socket)
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.address)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_idle_connection_is_kept_alive() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let socket = open_tcp("127.0.0.1", listener.local_addr().unwrap().port()).await.unwrap();
        assert!(SockRef::from(&socket).keepalive().unwrap());
        assert_eq!(SockRef::from(&socket).tcp_keepalive_time().unwrap(), KEEPALIVE);
    }
}
