//! TLS for `rediss://` URLs.

use std::fmt::Display;
use std::io;
use std::path::Path;
use std::sync::Arc;

use tokio::net::TcpStream;
use tokio::task::spawn_blocking;
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::{
    HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier,
};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::{
    ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme, crypto,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use crate::store::redis::config::TlsConfig;
use crate::values::error::{ConfigError, require};

/// The files are read for each connection, so that certificates can be replaced in place.
#[derive(Clone, PartialEq)]
pub(crate) struct Tls {
    config: TlsConfig,
    /// Empty with a `ca_file`. They are read once, as there are over a hundred.
    system_authorities: Arc<[CertificateDer<'static>]>,
    /// The names for which a server's certificate may be, beside its own host.
    seed_names: Vec<ServerName<'static>>,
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
    /// Checks that the files which `config` names can be used. `_url_field` is for the error of `no_tls.rs`.
    pub(crate) fn new(_url_field: &str, config: &TlsConfig) -> Result<Self, ConfigError> {
        let system =
            config.ca_file.is_none().then(|| rustls_native_certs::load_native_certs().certs);
        let system_authorities = system.unwrap_or_default().into();
        let tls = Self { config: config.clone(), system_authorities, seed_names: Vec::new() };
        let is_name = |name: &String| ServerName::try_from(name.trim()).is_ok();
        let problem = "must be a host name, such as cache.example.com";
        require(config.server_name.iter().all(is_name), "tls.server_name", problem)?;
        tls.read().map(|_| tls)
    }

    /// These settings, for the masters that `seeds` announce. Those are often announced by address, and have
    /// the certificate of a seed's name.
    pub(crate) fn announced_by<'a>(self, seeds: impl Iterator<Item = &'a str>) -> Self {
        let seed_names = seeds.filter_map(|host| ServerName::try_from(host.to_owned()).ok());
        Self { seed_names: seed_names.collect(), ..self }
    }

    fn read(&self) -> Result<ClientConfig, ConfigError> {
        self.read_files().map_err(|error| error.within("tls"))
    }

    fn read_files(&self) -> Result<ClientConfig, ConfigError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(match &self.config.ca_file {
            Some(path) => certificates("ca_file", path)?,
            None => self.system_authorities.to_vec(),
        });
        require(!roots.is_empty(), "ca_file", "no trusted certificate was found; name a file")?;
        // The app's choice of cryptography, if it has made one.
        #[allow(deprecated, reason = "ring lacks post-quantum key exchange, but builds everywhere")]
        let ring = || Arc::new(crypto::ring::default_provider());
        let provider = crypto::CryptoProvider::get_default().cloned().unwrap_or_else(ring);
        let usual = WebPkiServerVerifier::builder_with_provider(roots.into(), provider.clone());
        let verifier = AnyOfNames {
            usual: usual.build().map_err(invalid("ca_file"))?,
            other_names: if self.config.server_name.is_some() {
                Vec::new()
            } else {
                self.seed_names.clone()
            },
        };
        let builder = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(invalid(""))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier));
        match (&self.config.cert_file, &self.config.key_file) {
            (None, None) => Ok(builder.with_no_client_auth()),
            (Some(cert), Some(key)) => {
                // The parser's message may quote the key.
                let unreadable = |_| ConfigError::new("key_file", "is no readable PEM private key");
                let key = PrivateKeyDer::from_pem_file(key).map_err(unreadable)?;
                let chain = certificates("cert_file", cert)?;
                builder.with_client_auth_cert(chain, key).map_err(invalid("key_file"))
            }
            _ => Err(ConfigError::new("", "`cert_file` and `key_file` go together")),
        }
    }

    pub(super) async fn secure(
        &self,
        host: &str,
        socket: TcpStream,
    ) -> io::Result<TlsStream<TcpStream>> {
        let name = self.config.server_name.as_deref().map_or(host, str::trim);
        let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
        let own = self.clone();
        let client = spawn_blocking(move || own.read()).await?.map_err(io::Error::other)?;
        TlsConnector::from(Arc::new(client)).connect(name, socket).await
    }
}

/// Makes all the usual checks, for the name that was dialled and then for each of `other_names`.
#[derive(Debug)]
struct AnyOfNames {
    usual: Arc<WebPkiServerVerifier>,
    other_names: Vec<ServerName<'static>>,
}

impl ServerCertVerifier for AnyOfNames {
    fn verify_server_cert(
        &self,
        own: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        dialled: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let verify =
            |name: &ServerName<'_>| self.usual.verify_server_cert(own, chain, name, ocsp, now);
        verify(dialled).or_else(|error| {
            self.other_names.iter().find_map(|name| verify(name).ok()).ok_or(error)
        })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls12_signature(message, certificate, signed)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.usual.verify_tls13_signature(message, certificate, signed)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.usual.supported_verify_schemes()
    }
}
