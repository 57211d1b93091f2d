//! TLS for `rediss://` URLs.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

use sha2::{Digest, Sha256};
use tokio::net::TcpStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use tokio_rustls::rustls::{ClientConfig, RootCertStore, crypto};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::store::redis::config::TlsConfig;
use crate::values::error::{ConfigError, require};

#[derive(Clone)]
pub(crate) struct Tls {
    connector: TlsConnector,
    /// A digest of the certificates. A private key cannot change without its certificate.
    fingerprint: [u8; 32],
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        self.fingerprint == other.fingerprint
    }
}

fn invalid<E: Display>(field: &str) -> impl Fn(E) -> ConfigError {
    move |error| ConfigError::new(field, format_args!("cannot be used: {error}"))
}

fn certificates(field: &str, path: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let all = all.map_err(invalid(field))?;
    require(!all.is_empty(), field, "holds no PEM certificate").map(|()| all)
}

impl Tls {
    /// Reads the files that `config` names. The URL's field is blamed only in `no_tls.rs`.
    pub(crate) fn new(_url_field: &str, config: &TlsConfig) -> Result<Self, ConfigError> {
        Self::read(config).map_err(|error| error.within("tls"))
    }

    fn read(config: &TlsConfig) -> Result<Self, ConfigError> {
        let authorities = match &config.ca_file {
            Some(path) => certificates("ca_file", path)?,
            None => rustls_native_certs::load_native_certs().certs,
        };
        let (mut roots, mut digest) = (RootCertStore::empty(), Sha256::new());
        authorities.iter().for_each(|certificate| digest.update(certificate));
        roots.add_parsable_certificates(authorities);
        require(!roots.is_empty(), "ca_file", "no trusted certificate was found; name a file")?;
        // The app's choice of cryptography, if it has made one.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds everywhere")]
        let ring = || Arc::new(crypto::ring::default_provider());
        let provider = crypto::CryptoProvider::get_default().cloned().unwrap_or_else(ring);
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(invalid(""))?
            .with_root_certificates(roots);
        let client = match (&config.cert_file, &config.key_file) {
            (None, None) => builder.with_no_client_auth(),
            (Some(cert), Some(key)) => {
                // The parser's message may quote the key.
                let unreadable = |_| ConfigError::new("key_file", "is no readable PEM private key");
                let key = PrivateKeyDer::from_pem_file(key).map_err(unreadable)?;
                let chain = certificates("cert_file", cert)?;
                digest.update("client");
                chain.iter().for_each(|certificate| digest.update(certificate));
                builder.with_client_auth_cert(chain, key).map_err(invalid("key_file"))?
            }
            _ => return Err(ConfigError::new("", "`cert_file` and `key_file` go together")),
        };
        Ok(Self { connector: Arc::new(client).into(), fingerprint: digest.finalize().into() })
    }

    pub(super) async fn secure(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        self.connector.connect(name, socket).await
    }
}
