//! The client of the request that this thread is polling, for the extractor of its address.
//!
//! The request's extensions would take an allocation for every request from behind a proxy, whether
//! or not a handler asks.

use std::cell::Cell;
use std::net::IpAddr;

use super::address::{Address, Clients};
use super::request::{Peer, RequestView};

thread_local! {
    /// `None` while no gate is polling a handler.
    static CURRENT: Cell<Option<Client>> = const { Cell::new(None) };
}

/// Where a request's client is to be found.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Client {
    /// No proxy is trusted, so it is the socket's peer.
    Peer,
    /// The gate has looked behind the trusted proxies.
    Resolved(IpAddr),
}

impl Client {
    #[inline(always)]
    pub(crate) fn of(request: &impl RequestView, clients: &Clients) -> Self {
        if clients.ignored_header().is_some() {
            Self::Peer
        } else {
            Self::resolve(request, clients)
        }
    }

    #[inline(never)]
    fn resolve(request: &impl RequestView, clients: &Clients) -> Self {
        let address = clients.address(request.peer(), || clients.forwarded(request, None));
        address.map_or(Self::Peer, |address| Self::Resolved(address.into()))
    }

    /// Makes this the current client until the result is dropped. A gate that trusts no proxy keeps
    /// what one further out has resolved.
    #[inline(always)]
    pub(crate) fn enter(self) -> Entered {
        let outer = CURRENT.get();
        if outer.is_none() || matches!(self, Self::Resolved(_)) {
            CURRENT.set(Some(self));
        }
        Entered { outer }
    }

    pub(crate) fn current() -> Option<Self> {
        CURRENT.get()
    }

    pub(crate) fn address(self, peer: Option<Peer>) -> Option<IpAddr> {
        match (self, peer) {
            (Self::Resolved(address), _) => Some(address),
            (Self::Peer, Some(Peer::Ip(peer))) => Some(Address::new(peer).into()),
            (Self::Peer, _) => None,
        }
    }
}

/// Restores the client that was current before, also when a handler panics.
pub(crate) struct Entered {
    outer: Option<Client>,
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        CURRENT.set(self.outer);
    }
}
