//! One connection, driven by whoever holds it.
//!
//! The `redis` crate's managed connections re-send, queue without bound and wait outside their own
//! timeouts, so only its protocol layer is used.

use std::pin::pin;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, select};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Cmd, Pipeline, RedisConnectionInfo, RedisResult, Value};
use tokio::io::{AsyncRead, AsyncWrite};

use super::error::{StoreError, classify};
use super::login::Relogin;

/// One connection has at most this many unanswered calls.
pub(super) const MAX_CALLS: usize = 256;

pub(super) struct Connection {
    sender: MultiplexedConnection,
    /// Does the I/O; `None` once the socket is closed.
    driver: Option<BoxFuture<'static, ()>>,
}

impl Connection {
    pub(super) async fn log_in(
        socket: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        login: &RedisConnectionInfo,
        relogin: Option<Relogin>,
    ) -> Result<Self, StoreError> {
        let config = AsyncConnectionConfig::new()
            .set_response_timeout(None)
            .set_pipeline_buffer_size(2 * MAX_CALLS);
        let (sender, driver) = MultiplexedConnection::new_with_config(login, socket, config)
            .await
            .map_err(classify)?;
        let driver = match relogin.map(|relogin| relogin.run(sender.clone())) {
            Some(relogin) => select(relogin.boxed(), driver.boxed()).map(drop).boxed(),
            None => driver.boxed(),
        };
        Ok(Self { sender, driver: Some(driver) })
    }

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
        self.drive_until(self.send(command)).await
    }

    /// Like [`Self::query`], for commands that go together. Each has its own reply or error.
    pub(super) async fn query_all(
        &mut self,
        commands: &Pipeline,
    ) -> Result<Vec<Value>, StoreError> {
        let mut sender = self.sender.clone();
        self.drive_until(sender.send_packed_commands(commands, 0, commands.len()))
            .await
            .map_err(classify)
    }

    async fn drive_until<T>(&mut self, reply: impl Future<Output = T>) -> T {
        let mut reply = pin!(reply);
        std::future::poll_fn(|cx| {
            // A closed connection fails the reply.
            let _ = self.poll_closed(cx);
            reply.as_mut().poll(cx)
        })
        .await
    }
}
