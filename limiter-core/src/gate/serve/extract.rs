//! What handlers take from the gate as arguments, and what they return to it with `?`.

use std::fmt::Display;
use std::net::IpAddr;

use crate::backend::CallError;
use crate::gate::identity::{Client, Peer};
use crate::values::refusal::{Reason, Refusal};
use crate::values::reply::Reply;

/// What a handler has asked for and cannot have. Its reply is a 500 that names the fix.
#[derive(Debug, Clone, Copy)]
#[allow(missing_docs)]
pub enum Missing {
    Usage,
    Decisions,
    ClientAddress,
}

impl From<Missing> for Reply {
    fn from(missing: Missing) -> Self {
        let text = match missing {
            Missing::Usage => {
                "The handler takes a Usage, and its route has no metered limit. Give the route a \
                 limit with metered = true, or take an Option<Usage>."
            }
            Missing::Decisions => {
                "The handler takes the Decisions, and its route does not expose them. Set expose = \
                 true on the route, or take an Option<Decisions>."
            }
            Missing::ClientAddress => {
                "The handler takes a ClientAddress, and no gate is running it. Put the gate in front \
                 of the handler, and behind any middleware that moves requests to another task."
            }
        };
        Self::new(500).with_body("text/plain; charset=utf-8", text)
    }
}

/// The address of the client whose request, from `peer`, a gate is polling on this thread.
///
/// # Errors
///
/// A 500 that names the fix.
#[allow(clippy::result_large_err, reason = "it is returned once, to become the response")]
pub fn client_address(peer: Option<Peer>) -> Result<IpAddr, Reply> {
    let client = Client::current().ok_or(Missing::ClientAddress)?;
    Ok(client.address(|| peer).ok_or(Refusal::new(Reason::NoClientAddress))?.into())
}

/// A call's own error is logged, and becomes a 500 that does not repeat it.
impl<E: Display> From<CallError<E>> for Reply {
    fn from(error: CallError<E>) -> Self {
        match error {
            CallError::Refused(refusal) => refusal.into(),
            CallError::Failed(error) => failure(&error),
        }
    }
}

/// A failed load is logged, and becomes a 500 that does not repeat its error.
#[cfg(feature = "cache")]
impl From<crate::cache::CacheError> for Reply {
    fn from(error: crate::cache::CacheError) -> Self {
        match error {
            crate::cache::CacheError::Refused(refusal) => refusal.into(),
            crate::cache::CacheError::Store(error) => error.into(),
            error => failure(&error),
        }
    }
}

/// The reply carries no refusal, so that the route's breaker counts it.
fn failure(error: &dyn Display) -> Reply {
    tracing::error!(%error, "a handler has failed");
    Reply { refusal: None, has_problem_body: false, ..Refusal::new(Reason::HandlerFailed).into() }
}

/// Declares an adapter's `Usage`, `Decisions`, `ClientAddress` and `Rejection`. They must be the
/// adapter's own types, or it could not implement its framework's traits for them.
#[doc(hidden)]
#[macro_export]
macro_rules! handler_types {
    () => {
        $crate::handler_types!(
            /// Takes the real cost of a request to a route with a `metered` limit. It is an
            /// extractor, and is in the request's extensions. Clone it into the response body to
            /// report from there.
            #[derive(Debug, Clone)]
            Usage($crate::Usage)
        );
        $crate::handler_types!(
            /// What each limit decided, on a route with `expose = true`. It is an extractor, and is
            /// in the request's extensions.
            #[derive(Debug, Clone)]
            Decisions($crate::Decisions)
        );
        $crate::handler_types!(
            /// Extracts the client's address as the gate sees it, behind any trusted proxies.
            #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
            ClientAddress(::std::net::IpAddr)
        );

        /// A handler's error that is sent as a [`Reply`](crate::Reply). `?` makes one from a `Reply`,
        /// a `Refusal`, a `CallError`, a `CacheError` or a `StoreError`.
        #[derive(Debug, Clone)]
        pub struct Rejection(Box<$crate::Reply>);

        impl<T: Into<$crate::Reply>> From<T> for Rejection {
            fn from(reply: T) -> Self {
                Self(Box::new(reply.into()))
            }
        }

        impl Rejection {
            /// What is sent.
            pub fn reply(&self) -> &$crate::Reply {
                &self.0
            }
        }

        impl ::std::fmt::Display for Rejection {
            fn fmt(&self, f: &mut ::std::fmt::Formatter<'_>) -> ::std::fmt::Result {
                match self.0.refusal() {
                    Some(refusal) => refusal.fmt(f),
                    None => f.write_str(&String::from_utf8_lossy(self.0.body())),
                }
            }
        }

        impl ::std::error::Error for Rejection {}
    };
    ($(#[$meta:meta])+ $name:ident($inner:ty)) => {
        $(#[$meta])+
        pub struct $name(pub $inner);

        impl From<$inner> for $name {
            fn from(inner: $inner) -> Self {
                Self(inner)
            }
        }

        impl ::std::ops::Deref for $name {
            type Target = $inner;

            fn deref(&self) -> &$inner {
                &self.0
            }
        }
    };
}
