//! What the gate sees of a request.

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;

/// The other end of a request's socket.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Peer {
    /// A TCP peer.
    Ip(IpAddr),
    /// A Unix socket, which has no address.
    Unix,
}

/// Who is asking, as the app's own authentication found.
///
/// Put it in the request's extensions before the gate runs. Limits keyed by `user` use it.
#[derive(Clone, PartialEq, Eq)]
pub struct Identity {
    user: Arc<str>,
    plan: Option<Arc<str>>,
}

impl Identity {
    /// `user` is any text that is unique to the user, such as an id.
    pub fn new(user: impl Into<Arc<str>>) -> Self {
        Self { user: user.into(), plan: None }
    }

    /// Sets the plan, which picks among a limit's `plans`, whatever its letter case.
    #[must_use]
    pub fn with_plan(self, plan: impl Into<Arc<str>>) -> Self {
        Self { plan: Some(plan.into()), ..self }
    }

    /// The plan.
    pub fn plan(&self) -> Option<&str> {
        self.plan.as_deref()
    }

    /// The user.
    pub fn user(&self) -> &str {
        &self.user
    }
}

/// Leaves out the user, who may be an API key.
impl std::fmt::Debug for Identity {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Identity").field("plan", &self.plan).finish_non_exhaustive()
    }
}

/// A request, in no framework's terms. Adapters implement it, and hooks receive it.
pub trait RequestView {
    /// The method, such as `GET`.
    fn method(&self) -> &str;

    /// The host and port in the URI, as HTTP/2 sends them.
    fn authority(&self) -> Option<&str>;

    /// The whole path as the client sent it, also inside a nested router.
    fn path(&self) -> &str;

    /// The query, still encoded, without its `?`.
    fn query(&self) -> Option<&str>;

    /// Whether it came over a transport that gRPC can use: HTTP/2 or later.
    fn can_carry_grpc(&self) -> bool {
        false
    }

    /// The other end of the socket; `None` if the server did not pass it on.
    fn peer(&self) -> Option<Peer>;

    /// Calls `visit` with the name, in lower case, and the value of each header line.
    fn headers<'a>(&'a self, visit: &mut dyn FnMut(&'a str, &'a [u8]));

    /// Calls `visit` with each line of the header `name`, first to last. HTTP/2 has no `host`
    /// header, so the [`authority`](Self::authority) stands in for a missing one.
    fn header_lines<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        let mut found = false;
        self.headers(&mut |own, line| {
            if own.eq_ignore_ascii_case(name) {
                found = true;
                visit(line);
            }
        });
        if !found && name.eq_ignore_ascii_case("host") {
            self.authority().into_iter().for_each(|authority| visit(authority.as_bytes()));
        }
    }

    /// The identity in the request's extensions.
    fn identity(&self) -> Option<Identity>;

    /// Calls `visit` with the framework's own map of extensions. Each adapter's `extension`
    /// function is the easy way to read it.
    fn extensions(&self, visit: &mut dyn FnMut(&dyn Any));

    /// The first line of the header `name`, if it is UTF-8.
    fn header(&self, name: &str) -> Option<&str> {
        let mut first = None;
        self.header_lines(name, &mut |line| first = first.or(Some(line)));
        str::from_utf8(first?).ok()
    }
}
