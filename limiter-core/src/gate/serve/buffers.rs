//! A bound on the memory of request bodies that have arrived only in part.
//!
//! When it is reached, the body that has been arriving for longest gives way. Slow senders therefore
//! lose their own places, and cannot keep a new request out.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The buffers that are being filled, and their total size in bytes.
pub(super) struct Buffers {
    max_bytes: usize,
    state: Mutex<State>,
}

struct State {
    bytes: usize,
    next_id: u64,
    /// By id, and so oldest first: each one's size, and the sender whose drop evicts it.
    filling: BTreeMap<u64, (usize, oneshot::Sender<()>)>,
}

/// One buffer's share of the [`Buffers`], which it frees when dropped.
pub(super) struct Share<'a> {
    buffers: &'a Buffers,
    id: u64,
    /// Resolves once the buffer has to be given up.
    pub(super) evicted: oneshot::Receiver<()>,
}

impl Buffers {
    pub(super) const fn new(max_bytes: usize) -> Self {
        let state = State { bytes: 0, next_id: 0, filling: BTreeMap::new() };
        Self { max_bytes, state: Mutex::new(state) }
    }

    /// A share of no bytes yet.
    pub(super) fn share(&self) -> Share<'_> {
        let ((evict, evicted), mut state) = (oneshot::channel(), self.state.lock());
        let id = state.next_id;
        state.next_id += 1;
        state.filling.insert(id, (0, evict));
        Share { buffers: self, id, evicted }
    }
}

impl Share<'_> {
    /// Sets the buffer's size, and evicts the oldest ones until all fit.
    pub(super) fn resize(&self, bytes: usize) {
        let state = &mut *self.buffers.state.lock();
        let Some((size, _)) = state.filling.get_mut(&self.id) else { return };
        state.bytes = state.bytes - std::mem::replace(size, bytes) + bytes;
        while state.bytes > self.buffers.max_bytes
            && let Some((_, (size, _))) = state.filling.pop_first()
        {
            state.bytes -= size;
        }
    }
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut state = self.buffers.state.lock();
        state.bytes -= state.filling.remove(&self.id).map_or(0, |(size, _)| size);
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn the_oldest_buffers_give_way_and_a_finished_one_frees_its_bytes() {
        let buffers = Buffers::new(100);
        let mut shares = [(); 4].map(|()| buffers.share());
        shares.iter().zip([40, 40, 20, 50]).for_each(|(share, bytes)| share.resize(bytes));
        shares[0].resize(90);
        let evicted = shares.each_mut().map(|share| (&mut share.evicted).now_or_never().is_some());
        assert_eq!((evicted, buffers.state.lock().bytes), ([true, true, false, false], 70));
        drop(shares);
        let state = buffers.state.lock();
        assert_eq!((state.bytes, state.filling.len()), (0, 0));
    }
}
