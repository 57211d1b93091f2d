//! One connection, driven by whoever holds it.
//!
//! The `redis` crate's managed connections re-send, queue without bound and wait outside their own
//! timeouts, so only its protocol layer is used.

use std::fmt;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, ConnectionAddr, RedisConnectionInfo, RedisResult, Value, cmd,
};
use tokio::io::{AsyncRead, AsyncWrite};

use super::error::{StoreError, StoreErrorKind};
use super::tls::Tls;

/// One connection has at most this many unanswered calls.
pub(super) const MAX_CALLS: usize = 256;

/// How long dials and probes may take. No request waits for them beyond its own `timeout`, so they
/// can afford to outlast a slow server instead of storming it with new connections.
pub(crate) fn patience(timeout: Duration) -> Duration {
    timeout.max(Duration::from_secs(1))
}

/// A server and how to log in to it.
#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) address: ConnectionAddr,
    pub(crate) login: RedisConnectionInfo,
    pub(crate) in_cluster: bool,
    pub(crate) tls: Option<Tls>,
    /// The source of the script that each new connection loads, which spares its first call a retry.
    pub(crate) preload: &'static str,
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.login, &other.login);
        (&self.address, self.in_cluster, &self.tls)
            == (&other.address, other.in_cluster, &other.tls)
            && (own.username(), own.password()) == (theirs.username(), theirs.password())
            && (own.db(), own.protocol()) == (theirs.db(), theirs.protocol())
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.address)
    }
}

trait Socket: AsyncRead + AsyncWrite + Unpin + Send {}
impl<S: AsyncRead + AsyncWrite + Unpin + Send> Socket for S {}

impl Endpoint {
    pub(super) async fn dial(&self, patience: Duration) -> Result<Connection, StoreError> {
        let connect = async {
            let mut connection = self.log_in().await?;
            if self.takes_scripts(&mut connection).await {
                return Ok(connection);
            }
            // The connection may have been lost by chance, so a second one has to answer a PING and
            // then fail in the same way.
            let mut connection = self.log_in().await?;
            connection.query(cmd("PING")).await.map_err(|error| StoreError::from_redis(&error))?;
            match self.takes_scripts(&mut connection).await {
                true => Ok(connection),
                false => Err(StoreError::new(StoreErrorKind::Unsupported, &self.address)),
            }
        };
        tokio::time::timeout(patience, connect).await.unwrap_or_else(|_| Err(self.timed_out()))
    }

    /// A proxy shows itself by hanging up on `SCRIPT LOAD`, or by calling it unsupported. Redis hangs up
    /// too, after a protocol error, if it wants a password and gets over 16 KiB. Any other error will come
    /// again, with more to say, on a real call.
    async fn takes_scripts(&self, connection: &mut Connection) -> bool {
        let loaded = connection.query(cmd("SCRIPT").arg("LOAD").arg(self.preload).take()).await;
        !loaded.is_err_and(|error| {
            error.is_io_error()
                || ["unsupported command", "Protocol error"]
                    .iter()
                    .any(|own| error.to_string().contains(own))
        })
    }

    async fn log_in(&self) -> Result<Connection, StoreError> {
        let socket = self.open().await.map_err(|error| self.unreachable(error))?;
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(2 * MAX_CALLS);
        let login = self.login.clone().set_skip_set_lib_name();
        let (sender, driver) = MultiplexedConnection::new_with_config(&login, socket, config)
            .await
            .map_err(|error| StoreError::from_redis(&error))?;
        Ok(Connection { sender, driver: Some(driver.boxed()) })
    }

    async fn open(&self) -> std::io::Result<Box<dyn Socket>> {
        match &self.address {
            ConnectionAddr::Tcp(host, port) => {
                let socket = tokio::net::TcpStream::connect((host.as_str(), *port)).await?;
                socket.set_nodelay(true)?;
                if let Some(tls) = &self.tls {
                    return Ok(Box::new(tls.secure(host, socket).await?));
                }
                Ok(Box::new(socket))
            }
            #[cfg(unix)]
            ConnectionAddr::Unix(path) => {
                Ok(Box::new(tokio::net::UnixStream::connect(path).await?))
            }
            _ => Err(std::io::ErrorKind::Unsupported.into()),
        }
    }

    fn unreachable(&self, cause: impl fmt::Display) -> StoreError {
        StoreError::new(StoreErrorKind::Unreachable, format_args!("{}: {cause}", self.address))
    }

    pub(super) fn timed_out(&self) -> StoreError {
        StoreError::new(StoreErrorKind::Timeout, &self.address)
    }

    pub(super) fn disconnected(&self) -> StoreError {
        StoreError::new(StoreErrorKind::Disconnected, &self.address)
    }
}

pub(super) struct Connection {
    sender: MultiplexedConnection,
    /// Does the I/O; `None` once the socket is closed.
    driver: Option<BoxFuture<'static, ()>>,
}

impl Connection {
    /// The reply to `command`, which needs [`Self::poll_closed`] to be polled meanwhile.
    pub(super) fn send(&self, command: Cmd) -> impl Future<Output = RedisResult<Value>> + use<> {
        let mut sender = self.sender.clone();
        async move { sender.send_packed_command(&command).await?.extract_error() }
    }

    /// Like [`Self::send`], to a cluster node that is only just importing the keys' slot.
    pub(super) fn send_asking(
        &self,
        command: Cmd,
    ) -> impl Future<Output = RedisResult<Value>> + use<> {
        let (mut sender, mut both) = (self.sender.clone(), redis::pipe());
        both.cmd("ASKING").add_command(command);
        async move {
            let mut replies = sender.send_packed_commands(&both, 0, 2).await?.into_iter();
            replies.try_fold(Value::Nil, |_, reply| reply.extract_error())
        }
    }

    pub(super) fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(driver) = &mut self.driver {
            std::task::ready!(driver.poll_unpin(cx));
            self.driver = None;
        }
        Poll::Ready(())
    }

    pub(super) fn is_closed(&mut self) -> bool {
        self.poll_closed(&mut Context::from_waker(std::task::Waker::noop())).is_ready()
    }

    /// Sends `command` and drives the connection until its reply.
    pub(super) async fn query(&mut self, command: Cmd) -> RedisResult<Value> {
        let mut reply = std::pin::pin!(self.send(command));
        std::future::poll_fn(|cx| {
            // A closed connection fails the reply.
            let _ = self.poll_closed(cx);
            reply.as_mut().poll(cx)
        })
        .await
    }
}
