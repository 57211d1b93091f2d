//! A copy of a request, for use after the handler has taken the original.

use std::any::Any;
use std::fmt;

use super::request::{Identity, Peer, RequestView};

/// A request without its body and, but for the [`Identity`], without its extensions. Read it
/// through [`RequestView`].
#[derive(Clone)]
pub struct RequestHead {
    method: String,
    authority: Option<String>,
    path: String,
    query: Option<String>,
    peer: Option<Peer>,
    headers: Vec<(String, Vec<u8>)>,
    identity: Option<Identity>,
}

impl RequestHead {
    pub(crate) fn of(request: &dyn RequestView) -> Self {
        let mut headers = Vec::new();
        request.headers(&mut |name, line| headers.push((name.to_owned(), line.to_owned())));
        Self {
            method: request.method().to_owned(),
            authority: request.authority().map(str::to_owned),
            path: request.path().to_owned(),
            query: request.query().map(str::to_owned),
            peer: request.peer(),
            headers,
            identity: request.identity(),
        }
    }
}

impl RequestView for RequestHead {
    fn method(&self) -> &str {
        &self.method
    }

    fn authority(&self) -> Option<&str> {
        self.authority.as_deref()
    }

    fn path(&self) -> &str {
        &self.path
    }

    fn query(&self) -> Option<&str> {
        self.query.as_deref()
    }

    fn peer(&self) -> Option<Peer> {
        self.peer
    }

    fn headers<'a>(&'a self, visit: &mut dyn FnMut(&'a str, &'a [u8])) {
        self.headers.iter().for_each(|(name, line)| visit(name, line));
    }

    fn identity(&self) -> Option<Identity> {
        self.identity.clone()
    }

    fn extensions(&self, _: &mut dyn FnMut(&dyn Any)) {}
}

/// Leaves out the query and the headers, which may hold credentials.
impl fmt::Debug for RequestHead {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut head = f.debug_struct("RequestHead");
        head.field("method", &self.method).field("path", &self.path).finish_non_exhaustive()
    }
}
