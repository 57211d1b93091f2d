//! What the gate sends of its own: quota headers, gRPC statuses and stale copies.

pub(super) mod grpc;
mod headers;
mod stale;
mod storable;

pub use self::headers::{Field, FieldValue, digits};
pub(super) use self::headers::{HeaderStyles, QuotaStatus, ietf_policy};
pub(super) use self::stale::{Capture, StaleCache, StalePolicy, StaleWatch};
pub(super) use self::storable::may_write;
