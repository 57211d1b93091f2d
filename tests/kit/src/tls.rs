//! A server that speaks TLS, with certificates made on the spot.

use std::fs;
use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

use crate::RedisServer;
use crate::port::Port;

/// PEM files of a new authority, and of a server and a client that it has signed.
#[derive(Debug)]
pub struct Certificates(TempDir);

impl Certificates {
    /// The server's certificate is valid for `host` alone, which is a name or an address.
    pub fn for_host(host: &str) -> Self {
        let files = Self(TempDir::with_prefix("limiter-tls-").expect("a temporary directory"));
        let write = |name: &str, pem| fs::write(files.file(name), pem).expect("a writable file");
        let new_key = || KeyPair::generate().expect("randomness");
        let subject = |name: &str, host: &str| {
            let mut params = CertificateParams::new([host.to_owned()]).expect("a valid host");
            params.distinguished_name.push(DnType::CommonName, name);
            params
        };
        let mut authority = subject("test authority", "authority.invalid");
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let authority = CertifiedIssuer::self_signed(authority, new_key()).expect("a valid CA");
        write("ca.crt", authority.pem());
        for (name, host) in [("server", host), ("client", "client.invalid")] {
            let key = new_key();
            let certificate = subject(name, host).signed_by(&key, &authority).expect("a valid key");
            write(&format!("{name}.crt"), certificate.pem());
            write(&format!("{name}.key"), key.serialize_pem());
        }
        files
    }

    /// The authority's certificate.
    pub fn ca_file(&self) -> PathBuf {
        self.file("ca.crt")
    }

    /// The client's certificate.
    pub fn client_cert_file(&self) -> PathBuf {
        self.file("client.crt")
    }

    /// The client's private key.
    pub fn client_key_file(&self) -> PathBuf {
        self.file("client.key")
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}

/// A server with a TLS port beside its plain one.
#[derive(Debug)]
pub struct TlsServer {
    server: RedisServer,
    port: Port,
}

impl TlsServer {
    /// Starts a server that asks for no client certificate.
    pub fn start(certificates: &Certificates) -> Self {
        let port = Port::claim();
        let path = |name| certificates.file(name).display().to_string();
        let args = [
            ["--tls-port", &port.addr().port().to_string()],
            ["--tls-ca-cert-file", &path("ca.crt")],
            ["--tls-cert-file", &path("server.crt")],
            ["--tls-key-file", &path("server.key")],
            ["--tls-auth-clients", "no"],
        ];
        Self { server: RedisServer::start_with(args.as_flattened()), port }
    }

    /// From now on, a new connection needs a certificate that the authority has signed.
    pub fn require_client_certificates(&self) {
        self.server.run("CONFIG SET tls-auth-clients yes");
    }

    /// `rediss://127.0.0.1:PORT`.
    pub fn url(&self) -> String {
        format!("rediss://{}", self.port.addr())
    }

    /// The same server through its plain port.
    pub fn server(&self) -> &RedisServer {
        &self.server
    }
}
