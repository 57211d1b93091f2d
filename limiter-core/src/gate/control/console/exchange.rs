//! What a replica and Redis tell each other in one call. `exchange.lua` is the other side.

#[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "there is no store to send it to"))]
pub(super) struct Exchange<'a> {
    /// The version of the stored changes that this replica has.
    pub(super) known_version: &'a [u8],
    /// The changes to store, after their version. They are stored only if `known_version` is current.
    pub(super) changes: Option<&'a str>,
    /// Whether an operator is looking at this replica's console.
    pub(super) is_looking: bool,
    pub(super) replica_id: &'a str,
    /// This replica's report as JSON, if one is due.
    pub(super) report: Option<&'a str>,
}

pub(super) struct ExchangeReply {
    /// The stored changes, after their version; `None` if the replica has that version.
    pub(super) changes: Option<Vec<u8>>,
    /// Whether an operator was looking at any replica's console before this call.
    pub(super) is_watched: bool,
    /// The ids of the other replicas that have a report. Empty unless this one looks or reports.
    pub(super) reporters: Vec<String>,
}
