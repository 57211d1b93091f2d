//! Plain values that every other module speaks in.

pub(crate) mod calendar;
mod counter;
pub(crate) mod decision;
pub(crate) mod error;
pub(crate) mod key;
pub(crate) mod key_part;
pub(crate) mod on_cancel;
pub(crate) mod permit;
pub(crate) mod problem;
pub(crate) mod quota;
mod quota_text;
pub(crate) mod rate;
pub(crate) mod refusal;
pub(crate) mod reply;
pub(crate) mod store_error;
pub(crate) mod time;
