//! What a configuration would do, found without a server. This is for `limiter-cli`, and changes between releases.

mod compile;
mod inspect;
mod logged;
mod need;
mod replay;
mod report;

pub use self::inspect::{Applied, Explanation, Inspection, LimitBound};
pub use self::logged::LoggedRequest;
pub use self::replay::Replay;
pub use self::report::{ClientReport, LimitReport, ReplayReport};
