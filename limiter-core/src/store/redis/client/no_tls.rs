//! What takes the place of `tls.rs` without the cargo feature `redis-tls`.

use tokio::net::TcpStream;

use crate::store::redis::config::TlsConfig;
use crate::values::error::ConfigError;

#[derive(Clone, PartialEq)]
pub(crate) enum Tls {}

impl Tls {
    /// Fails, and blames `url_field`.
    pub(crate) fn new(url_field: &str, _: &TlsConfig) -> Result<Self, ConfigError> {
        let problem = r#"TLS needs the cargo feature "redis-tls"; add it to the dependency"#;
        Err(ConfigError::new(url_field, problem))
    }

    pub(crate) fn announced_by<'a>(self, _: impl Iterator<Item = &'a str>) -> Self {
        self
    }

    pub(super) async fn secure(&self, _: &str, _: TcpStream) -> std::io::Result<TcpStream> {
        match *self {}
    }
}
