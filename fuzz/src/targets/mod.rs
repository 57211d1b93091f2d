//! One target for each kind of input from outside.

mod access_log;
mod body;
mod console;
mod file;
mod forwarding;
mod pattern;
mod request;
mod stored;
mod stored_changes;
mod stored_reports;
mod vendor;
mod words;

use crate::support::Target;

pub(crate) static ALL: [Target; 12] = [
    access_log::TARGET,
    body::TARGET,
    console::TARGET,
    file::TARGET,
    forwarding::TARGET,
    pattern::TARGET,
    request::TARGET,
    stored::TARGET,
    stored_changes::TARGET,
    stored_reports::TARGET,
    vendor::TARGET,
    words::TARGET,
];
