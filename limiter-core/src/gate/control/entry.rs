//! What an adapter calls on a gate.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::thread;

use super::handle::Gate;
use crate::gate::identity::built_in_worker;
use crate::gate::serve::{self, Adapter, GateFuture, Guarded};

/// Runs `request` through `gate` to `service`, which must be ready. `boxed` puts
/// [`Guarded::run`] in the framework's kind of box.
#[inline(always)]
pub fn serve<A: Adapter, B>(
    gate: &Gate,
    service: &mut A::Service,
    request: A::Request,
    boxed: impl FnOnce(Guarded<A>) -> B,
) -> GateFuture<A, B> {
    serve::serve(&gate.0.rules, service, request, boxed)
}

/// For frameworks that build their app once per worker: called on the worker's thread, it warns if
/// the workers are each building a gate of their own.
pub fn start_worker(gate: &Gate) {
    if gate.0.built_on == thread::current().id() {
        built_in_worker(BuildHasherDefault::<DefaultHasher>::new().hash_one(gate.to_string()));
    }
}
