//! What an adapter calls: once where it puts a gate in front of a service, and once per request.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::handle::Gate;
use crate::gate::identity::built_in_worker;
use crate::gate::serve::{self, Adapter, GateFuture, Guarded};

/// The threads that a gate remembers having been mounted on.
const MAX_THREADS: usize = 1_024;

/// Runs `request` through `gate` to `service`, which must be ready. `boxed` puts
/// [`Guarded::run`] in the framework's kind of box.
#[inline(always)]
pub fn serve<A: Adapter, B>(
    gate: &Gate,
    service: &mut A::Service,
    mut request: A::Request,
    boxed: impl FnOnce(Guarded<A>) -> B,
) -> GateFuture<A, B> {
    if gate.0.may_be_nested.load(Relaxed) && has_passed::<A>(gate, &mut request) {
        return GateFuture::admitted(A::call(service, request), None);
    }
    serve::serve(&gate.0.rulebook.rules.load(), service, request, boxed)
}

/// Marks the request as having come through `gate`, and returns whether it had already.
#[cold]
fn has_passed<A: Adapter>(gate: &Gate, request: &mut A::Request) -> bool {
    /// The addresses of the gates.
    #[derive(Default, Clone)]
    struct Passed(smallvec::SmallVec<[usize; 2]>);

    let (own, mut has_passed) = (Arc::as_ptr(&gate.0).addr(), false);
    A::extend(request, |passed: Option<Passed>| {
        let mut passed = passed.unwrap_or_default();
        has_passed = passed.0.contains(&own);
        passed.0.extend((!has_passed).then_some(own));
        passed
    });
    has_passed
}

/// Takes note that this thread is putting `gate` in front of a service. Once a thread has done so
/// twice, one may be inside the other, and requests are marked so that none is charged twice.
pub fn mount(gate: &Gate) {
    let (mut threads, own) = (gate.0.mounted_on.lock(), thread::current().id());
    if threads.contains(&own) {
        gate.0.may_be_nested.store(true, Relaxed);
    } else if threads.len() < MAX_THREADS {
        threads.push(own);
    }
}

/// Like [`mount`], for frameworks that build their app once per worker. It also warns if the workers
/// are each building a gate of their own.
pub fn start_worker(gate: &Gate) {
    mount(gate);
    if gate.0.built_on == thread::current().id() {
        built_in_worker(BuildHasherDefault::<DefaultHasher>::new().hash_one(gate.to_string()));
    }
}
