//! Who a connection says that it is, at its start and whenever the password changes.

use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{RedisConnectionInfo, cmd};
use tokio::sync::watch;
use tokio::time::timeout;

use super::error::{StoreError, StoreErrorKind};
use super::rotation::{Latest, MIN_PAUSE, Rotation};
use crate::store::redis::credentials::Credentials;

#[derive(Clone, Default)]
pub(crate) struct Login {
    /// The user, the database, and the password unless that is rotated.
    pub(crate) fixed: RedisConnectionInfo,
    pub(crate) rotation: Option<Arc<Rotation>>,
}

impl PartialEq for Login {
    fn eq(&self, other: &Self) -> bool {
        let (own, theirs) = (&self.fixed, &other.fixed);
        (own.username(), own.password()) == (theirs.username(), theirs.password())
            && (own.db(), own.protocol()) == (theirs.db(), theirs.protocol())
            && self.rotation == other.rotation
    }
}

impl Login {
    pub(crate) fn has_password(&self) -> bool {
        self.fixed.password().is_some() || self.rotation.is_some()
    }

    /// Calls `log_in` with what a new connection starts with, and what then keeps it logged in. If a new password
    /// is rejected, as the server has yet to be told of it, it is called again with the one before.
    pub(super) async fn dial<T, F: Future<Output = Result<T, StoreError>>>(
        &self,
        log_in: impl Fn(RedisConnectionInfo, Option<Relogin>) -> F,
    ) -> Result<T, StoreError> {
        let fixed = self.fixed.clone().set_skip_set_lib_name();
        let Some(rotation) = &self.rotation else { return log_in(fixed, None).await };
        let (latest, changes) = rotation.for_dial().await?;
        let attempt = |current: &Credentials| {
            let (fixed, rotation, changes) = (fixed.clone(), rotation.clone(), changes.clone());
            log_in(
                with(&fixed, current),
                Some(Relogin { fixed, rotation, current: current.clone(), changes }),
            )
        };
        let error = match attempt(&latest).await {
            Err(error) if error.kind() == StoreErrorKind::Authentication => error,
            other => return other.inspect(|_| *rotation.accepted.lock() = Some(latest)),
        };
        rotation.note_rejection(&latest);
        let older = rotation.accepted.lock().clone().filter(|older| *older != latest);
        attempt(&older.ok_or(error)?).await
    }
}

fn with(fixed: &RedisConnectionInfo, credentials: &Credentials) -> RedisConnectionInfo {
    let login = fixed.clone().set_password(&credentials.password);
    credentials.username.iter().fold(login, RedisConnectionInfo::set_username)
}

/// Repeats `AUTH` on an open connection, which a server may close once its token has expired.
pub(super) struct Relogin {
    fixed: RedisConnectionInfo,
    rotation: Arc<Rotation>,
    /// What the server has last accepted on this connection.
    current: Credentials,
    changes: watch::Receiver<Latest>,
}

impl Relogin {
    /// Never ends. A server that rejects a new password keeps the connection's login, and is asked again.
    pub(super) async fn run(mut self, mut connection: MultiplexedConnection) {
        loop {
            let latest = self.changes.borrow_and_update().clone().and_then(Result::ok);
            let Some(next) = latest.filter(|latest| *latest != self.current) else {
                // This cannot fail, as `rotation` keeps the sender alive.
                _ = self.changes.changed().await;
                continue;
            };
            let login = with(&self.fixed, &next);
            match cmd("AUTH")
                .arg((login.username(), login.password()))
                .exec_async(&mut connection)
                .await
            {
                Ok(()) => {
                    (*self.rotation.accepted.lock(), self.current) = (Some(next.clone()), next)
                }
                Err(error) => {
                    if !error.is_io_error() {
                        self.rotation.note_rejection(&next);
                    }
                    _ = timeout(MIN_PAUSE, self.changes.changed()).await;
                }
            }
        }
    }
}
