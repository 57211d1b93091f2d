//! Certificates made on the spot.

use std::fs;
use std::path::PathBuf;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tempfile::TempDir;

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

    /// Overwrites each file with that of `other`, as a rotation in place does.
    pub fn replace_with(&self, other: &Self) {
        for name in ["ca.crt", "server.crt", "server.key", "client.crt", "client.key"] {
            fs::copy(other.file(name), self.file(name)).expect("a writable file");
        }
    }

    /// The arguments of a server that speaks TLS, also to its peers, and asks for no client certificate.
    pub(crate) fn server_args(&self) -> Vec<String> {
        let path = |name| self.file(name).display().to_string();
        let args = [
            ["--tls-ca-cert-file", &path("ca.crt")],
            ["--tls-cert-file", &path("server.crt")],
            ["--tls-key-file", &path("server.key")],
            ["--tls-auth-clients", "no"],
            ["--tls-replication", "yes"],
            ["--tls-cluster", "yes"],
        ];
        args.as_flattened().iter().map(|&arg| arg.to_owned()).collect()
    }

    fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }
}
