//! What a request still holds while its response body is on its way.

use std::fmt;
use std::sync::Arc;

use crate::backend::{BackendState, Call, Slot};
use crate::gate::admit::Settlement;
use crate::gate::respond::{Capture, grpc};
use crate::limit::Charges;

/// What is known of a response body before it is read.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BodyShape {
    /// It has no data.
    Empty,
    /// It has this size, and may or may not be a stream.
    Sized(u64),
    /// It is a stream.
    Stream,
}

/// Follows a response body to its end. Dropping it earlier means that the client left.
pub struct BodyWatch {
    slot: Option<Slot>,
    /// The call's places under its backend's limits, which last as long as the slot.
    places: Option<Box<Charges>>,
    capture: Option<Box<Capture>>,
    settlement: Option<Box<Settlement>>,
    /// The breaker's permit, kept while the body can still break or its trailers tell of a failure.
    call: Option<Call<Arc<BackendState>>>,
    pub(super) web_trailers: Option<Box<grpc::WebTrailers>>,
    /// The bytes still to come, if known: a server may stop reading there.
    pub(super) remaining: Option<u64>,
}

impl BodyWatch {
    /// Takes over what a grant still holds once the head of the answer has been judged.
    #[inline]
    pub(super) fn new(
        mut call: Option<Call<Arc<BackendState>>>,
        settlement: Option<Box<Settlement>>,
        capture: Option<Box<Capture>>,
    ) -> Self {
        let slot = call.as_mut().and_then(Call::take_slot);
        Self {
            slot,
            places: call.as_mut().and_then(|call| call.charges.take()),
            capture,
            settlement,
            call: call.filter(Call::is_unjudged),
            web_trailers: None,
            remaining: None,
        }
    }

    /// Releases whatever a body of this shape does not need. `None` if nothing is left to watch.
    #[inline]
    pub fn follow(mut self, shape: BodyShape) -> Option<Box<Self>> {
        /// A body that knows its size is nearly always in memory, and if this small cannot keep a
        /// backend busy. A larger one shows what it is when first read.
        const SMALL: u64 = 64 << 10;
        match shape {
            BodyShape::Empty => {
                self.end();
                return None;
            }
            BodyShape::Sized(..=SMALL) => {
                (self.slot, self.places) = (None, None);
                self.call.take_if(|call| !call.is_deferred());
            }
            BodyShape::Sized(_) | BodyShape::Stream => self.call.iter_mut().for_each(Call::stream),
        }
        if let BodyShape::Sized(size) = shape {
            self.remaining = Some(size);
        }
        (!self.is_idle()).then(|| Box::new(self))
    }

    #[inline]
    pub(super) fn is_idle(&self) -> bool {
        self.slot.is_none()
            && self.places.is_none()
            && self.capture.is_none()
            && self.settlement.is_none()
            && self.call.is_none()
    }

    /// Takes note that the server asks for more of the body. Since the last chunk it has been waiting
    /// for the client to read.
    pub fn resume(&mut self) {
        self.slot.iter_mut().for_each(Slot::resume);
    }

    /// Takes note of a chunk of the body.
    pub fn data(&mut self, chunk: &[u8]) {
        self.slot.iter_mut().for_each(Slot::await_client);
        self.capture.take_if(|capture| !capture.push(chunk));
        self.web_trailers.iter_mut().for_each(|trailers| trailers.push(chunk));
        self.remaining = self.remaining.map(|left| left.saturating_sub(chunk.len() as u64));
        let awaits_trailers =
            self.call.as_ref().is_some_and(Call::is_deferred) && self.web_trailers.is_none();
        if self.remaining == Some(0) && !awaits_trailers {
            self.end();
        }
    }

    /// Takes note of trailers, which a stale copy could not replay.
    pub fn trailers(&mut self, grpc_status: Option<&[u8]>) {
        let status = grpc_status.map(grpc::http_status);
        if let (Some(status), Some(settlement)) = (status, &mut self.settlement) {
            settlement.answered(status);
        }
        if status >= Some(500) {
            self.call.take().iter_mut().for_each(Call::break_off);
        }
        self.capture = None;
        self.end();
    }

    /// Takes note that the body has ended in an error.
    pub fn fail(mut self) {
        self.call.iter_mut().for_each(Call::break_off);
    }

    /// Takes note that the body is complete: frees the slot, settles, and stores the stale copy.
    #[inline]
    pub fn end(&mut self) {
        if let Some(trailers) = self.web_trailers.take() {
            return self.trailers(trailers.status());
        }
        (self.slot, self.places, self.call) = (None, None, None);
        if let Some(mut settlement) = self.settlement.take() {
            settlement.end();
        }
        if let Some(capture) = self.capture.take() {
            capture.keep();
        }
    }
}

impl fmt::Debug for BodyWatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BodyWatch").finish_non_exhaustive()
    }
}
