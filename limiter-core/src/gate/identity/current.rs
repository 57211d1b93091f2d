//! The client of the request that this thread is polling, for the extractor of its address.
//!
//! The request's extensions would take an allocation for every request from behind a proxy, whether
//! or not a handler asks.

use std::cell::Cell;

use super::address::{Address, Clients};
use super::hints::GateHints;
use super::request::{Peer, RequestView};

thread_local! {
    /// `None` while no gate is polling a handler.
    static CURRENT: Cell<Option<Client>> = const { Cell::new(None) };
}

/// Where a request's client is to be found.
#[derive(Debug, Default, Clone, Copy)]
pub(crate) enum Client {
    /// No proxy is trusted, so it is the socket's peer.
    #[default]
    Peer,
    /// The gate has looked behind the trusted proxies.
    Resolved(Address),
}

impl Client {
    /// Looks behind the trusted proxies, which is done once for each request.
    #[inline(never)]
    pub(crate) fn resolve(
        request: &impl RequestView,
        clients: &Clients,
        hints: &GateHints,
    ) -> Self {
        let address = clients.address(request.peer(), || clients.forwarded(request, hints));
        address.map_or(Self::Peer, Self::Resolved)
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

    /// `peer` gives the other end of the request's socket.
    #[inline(always)]
    pub(crate) fn address(self, peer: impl FnOnce() -> Option<Peer>) -> Option<Address> {
        match self {
            Self::Resolved(address) => Some(address),
            Self::Peer => match peer()? {
                Peer::Ip(peer) => Some(Address::new(peer)),
                _ => None,
            },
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
