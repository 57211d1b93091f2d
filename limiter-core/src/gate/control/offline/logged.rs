//! A request, as an access log has it.

use std::any::Any;
use std::net::IpAddr;
use std::time::SystemTime;

use crate::gate::identity::{Identity, Peer, RequestView};
use crate::values::key_part::KeyPart;

/// One line of an access log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct LoggedRequest<'a> {
    /// When it came.
    pub time: SystemTime,
    /// The other end of the socket.
    pub peer: IpAddr,
    /// The user who had signed in.
    pub user: Option<&'a str>,
    /// The method.
    pub method: &'a str,
    /// The path and the query.
    pub target: &'a str,
    /// The answer's status.
    pub status: u16,
    /// The values of [`Self::HEADERS`], where the log has them.
    pub headers: [Option<&'a str>; 4],
}

impl LoggedRequest<'_> {
    /// The headers that logs commonly have.
    pub const HEADERS: [&'static str; 4] = ["host", "referer", "user-agent", "x-forwarded-for"];

    /// Whether a log can hold this part of a key.
    pub(super) fn can_have(part: &KeyPart) -> bool {
        match part {
            KeyPart::Header(name) => Self::HEADERS.contains(&name.as_str()),
            KeyPart::Cookie(_) | KeyPart::Custom(_) | KeyPart::Json(_) | KeyPart::Form(_) => false,
            _ => true,
        }
    }
}

impl RequestView for LoggedRequest<'_> {
    fn method(&self) -> &str {
        self.method
    }

    fn authority(&self) -> Option<&str> {
        None
    }

    fn path(&self) -> &str {
        self.target.split_once('?').map_or(self.target, |(path, _)| path)
    }

    fn query(&self) -> Option<&str> {
        Some(self.target.split_once('?')?.1)
    }

    fn peer(&self) -> Option<Peer> {
        Some(Peer::Ip(self.peer))
    }

    fn headers<'a>(&'a self, visit: &mut dyn FnMut(&'a str, &'a [u8])) {
        for (name, value) in Self::HEADERS.into_iter().zip(self.headers) {
            value.into_iter().for_each(|value| visit(name, value.as_bytes()));
        }
    }

    fn identity(&self) -> Option<Identity> {
        self.user.map(Identity::new)
    }

    fn extensions(&self, _: &mut dyn FnMut(&dyn Any)) {}
}
