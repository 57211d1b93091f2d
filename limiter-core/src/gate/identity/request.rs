//! What the gate sees of a request.

use std::any::Any;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::values::quota::Quota;

/// Whether any identity in this process has been given a quota. Until then, no request is searched for one.
static QUOTAS_IN_USE: AtomicBool = AtomicBool::new(false);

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
    quotas: Option<Arc<[LimitQuota]>>,
}

/// The name of a limit, and a quota for it.
type LimitQuota = (Box<str>, Quota);

impl Identity {
    /// `user` is any text that is unique to the user, such as an id.
    pub fn new(user: impl Into<Arc<str>>) -> Self {
        Self { user: user.into(), plan: None, quotas: None }
    }

    /// Sets the plan, which picks among a limit's `plans`, whatever its letter case.
    #[must_use]
    pub fn with_plan(self, plan: impl Into<Arc<str>>) -> Self {
        Self { plan: Some(plan.into()), ..self }
    }

    /// Gives this user a `quota` of their own for the named `limit`, such as one from the app's database.
    /// It stands in for their plan's, unless that is blocked, and yields to an override.
    ///
    /// It takes on the limit's algorithm and time zone, so `"50000/month".parse()?` suits a calendar too.
    #[must_use]
    pub fn with_quota(self, limit: &str, quota: Quota) -> Self {
        if !Self::quotas_are_in_use() {
            QUOTAS_IN_USE.store(true, Relaxed);
        }
        let others = self.quotas.as_deref().unwrap_or_default().iter().cloned();
        Self { quotas: Some(others.chain([(limit.trim().into(), quota)]).collect()), ..self }
    }

    /// The quota that was last [given](Self::with_quota) for `limit`.
    pub fn quota(&self, limit: &str) -> Option<Quota> {
        let own = self.quotas.as_ref()?.iter().rfind(|(name, _)| name.eq_ignore_ascii_case(limit));
        own.map(|(_, quota)| *quota)
    }

    pub(crate) fn has_quotas(&self) -> bool {
        self.quotas.is_some()
    }

    #[inline]
    pub(crate) fn quotas_are_in_use() -> bool {
        QUOTAS_IN_USE.load(Relaxed)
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
    #[inline]
    fn header_lines<'a>(&'a self, name: &str, visit: &mut dyn FnMut(&'a [u8])) {
        let mut found = false;
        self.headers(&mut |own, line| {
            // Names nearly always come in lower case, and the exact comparison is the faster.
            if own == name || own.eq_ignore_ascii_case(name) {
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
