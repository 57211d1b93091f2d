//! Who a connection says that it is, at its start and whenever the password changes.

use std::sync::Arc;

use redis::aio::MultiplexedConnection;
use redis::{RedisConnectionInfo, cmd};
use tokio::sync::watch;
use tokio::time::timeout;

use super::error::StoreError;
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

    /// What a new connection starts with, and what then keeps it logged in.
    pub(super) async fn for_dial(
        &self,
    ) -> Result<(RedisConnectionInfo, Option<Relogin>), StoreError> {
        let fixed = self.fixed.clone().set_skip_set_lib_name();
        let Some(rotation) = &self.rotation else { return Ok((fixed, None)) };
        let (credentials, changes) = rotation.for_dial().await?;
        let current = with(&fixed, &credentials);
        Ok((current.clone(), Some(Relogin { fixed, current, changes })))
    }
}

fn with(fixed: &RedisConnectionInfo, credentials: &Credentials) -> RedisConnectionInfo {
    let login = fixed.clone().set_password(&credentials.password);
    credentials.username.iter().fold(login, RedisConnectionInfo::set_username)
}

/// Repeats `AUTH` on an open connection, which a server may close once its token has expired.
pub(super) struct Relogin {
    fixed: RedisConnectionInfo,
    /// What the server has last accepted.
    current: RedisConnectionInfo,
    changes: watch::Receiver<Latest>,
}

impl Relogin {
    /// Never ends. A server that rejects a new password keeps the connection's login, and may only not
    /// have been told yet, so it is asked again.
    pub(super) async fn run(mut self, mut connection: MultiplexedConnection) {
        let mut is_behind = false;
        loop {
            let changed = self.changes.changed();
            let has_source = match is_behind {
                true => timeout(MIN_PAUSE, changed).await.unwrap_or(Ok(())).is_ok(),
                false => changed.await.is_ok(),
            };
            if !has_source {
                return std::future::pending().await;
            }
            let Some(Ok(credentials)) = self.changes.borrow_and_update().clone() else { continue };
            let next = with(&self.fixed, &credentials);
            let login = (next.username(), next.password());
            is_behind = login != (self.current.username(), self.current.password())
                && cmd("AUTH").arg(login).exec_async(&mut connection).await.is_err();
            if !is_behind {
                self.current = next;
            }
        }
    }
}
