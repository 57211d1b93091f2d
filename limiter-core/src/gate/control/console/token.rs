//! The secret without which a console shows and changes nothing.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::limit::limiter::Limiter;
use crate::values::error::{ConfigError, require};
use crate::values::quota::Quota;

const MIN_LENGTH: usize = 16;
const MAX_LENGTH: usize = 1_024;
const LOADS_PER_MINUTE: u64 = 120;
const GUESSES_PER_MINUTE: u64 = 10;

pub(super) struct Token {
    /// Digests are compared, so that the time taken shows not even the length.
    digest: [u8; 32],
    /// Counts the wrong tokens of all clients together.
    guesses: Limiter,
    /// Counts each client's requests that skip the gate without the token.
    tokenless: Limiter,
}

pub(super) enum Access {
    Granted,
    Denied,
    /// The token is wrong, as were too many before it.
    Throttled(Duration),
}

impl Token {
    pub(super) fn new(token: &str) -> Result<Self, ConfigError> {
        let token = token.trim();
        let fix = "must have 16 to 1,024 characters; `openssl rand -hex 16` makes one";
        require((MIN_LENGTH..=MAX_LENGTH).contains(&token.len()), "token", fix)?;
        let plain = "must be ASCII without spaces, as it is sent in a header";
        require(token.bytes().all(|byte| byte.is_ascii_graphic()), "token", plain)?;
        let per_minute =
            |count| Quota::token_bucket(count, Duration::from_secs(60)).map(Limiter::new);
        let (guesses, tokenless) = (per_minute(GUESSES_PER_MINUTE)?, per_minute(LOADS_PER_MINUTE)?);
        Ok(Self { digest: Sha256::digest(token).into(), guesses, tokenless })
    }

    /// `authorization` is the value of that header.
    fn is_in(&self, authorization: &str) -> bool {
        let (scheme, token) = authorization.trim().split_once(' ').unwrap_or_default();
        scheme.eq_ignore_ascii_case("bearer")
            && Sha256::digest(token.trim()).ct_eq(&self.digest).into()
    }

    /// The page loads without the token. But the same gate may guard a server where the console's paths lead to
    /// the app, so only a few such requests of each client skip it.
    pub(super) fn may_skip_gate(
        &self,
        authorization: Option<&str>,
        client: Option<IpAddr>,
    ) -> bool {
        let client = client.unwrap_or(Ipv4Addr::UNSPECIFIED.into());
        authorization.is_some_and(|line| self.is_in(line))
            || self.tokenless.check(client).is_allowed()
    }

    /// The right token is never throttled.
    pub(super) fn check(&self, authorization: Option<&str>) -> Access {
        match authorization {
            None => return Access::Denied,
            Some(line) if self.is_in(line) => return Access::Granted,
            Some(_) => {}
        }
        let guess = self.guesses.check(());
        if guess.is_allowed() {
            tracing::warn!("a request to the console had a wrong token");
        }
        guess.retry_after().map_or(Access::Denied, Access::Throttled)
    }
}
