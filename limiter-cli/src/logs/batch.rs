//! Requests that have outlived their lines, with their texts in one buffer.

use std::net::IpAddr;
use std::time::SystemTime;

use limiter_core::offline::LoggedRequest;

/// The method, the target, the user and the headers.
const TEXTS: usize = 3 + LoggedRequest::HEADERS.len();

#[derive(Default)]
pub(super) struct Batch {
    text: String,
    rows: Vec<Row>,
}

struct Row {
    time: SystemTime,
    peer: IpAddr,
    status: u16,
    /// Where each of its texts starts in [`Batch::text`], and where the last one ends.
    bounds: [u32; TEXTS + 1],
}

impl Batch {
    pub(super) fn push(&mut self, request: &LoggedRequest<'_>) {
        let LoggedRequest { time, peer, user, method, target, status, headers } = *request;
        let mut bounds = [self.text.len() as u32; TEXTS + 1];
        for (end, text) in bounds[1..]
            .iter_mut()
            .zip([Some(method), Some(target), user].into_iter().chain(headers))
        {
            self.text.push_str(text.unwrap_or_default());
            *end = self.text.len() as u32;
        }
        self.rows.push(Row { time, peer, status, bounds });
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.text.len() + size_of_val(&*self.rows)
    }

    pub(super) fn time(&self, index: usize) -> SystemTime {
        self.rows[index].time
    }

    pub(super) fn get(&self, index: usize) -> LoggedRequest<'_> {
        let Row { time, peer, status, bounds } = self.rows[index];
        let text = |at: usize| &self.text[bounds[at] as usize..bounds[at + 1] as usize];
        let given = |at| Some(text(at)).filter(|text| !text.is_empty());
        let headers = std::array::from_fn(|at| given(3 + at));
        LoggedRequest {
            time,
            peer,
            status,
            method: text(0),
            target: text(1),
            user: given(2),
            headers,
        }
    }
}
