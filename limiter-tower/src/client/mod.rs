//! A backend around an HTTP client.

mod exchange;
mod layer;
#[cfg(feature = "reqwest")]
mod middleware;

pub use self::layer::{BackendLayer, BackendService};
#[cfg(feature = "reqwest")]
pub use self::middleware::BackendMiddleware;
