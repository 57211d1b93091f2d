//! How many replicas enforce each limit.

mod census;
mod heartbeat;
mod replica;

pub(super) use self::census::{Census, Member};
pub(super) use self::heartbeat::INTERVAL as HEARTBEAT_INTERVAL;
pub(crate) use self::replica::Fleet;
