//! Calls to a console.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::Value;
use ureq::Agent;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};

const TIMEOUT: Duration = Duration::from_secs(15);

pub(crate) struct Client {
    agent: Agent,
    url: String,
    authorization: String,
}

impl Client {
    pub(crate) fn new(url: &str) -> Result<Self> {
        let token = std::env::var("LIMITER_TOKEN").unwrap_or_default();
        ensure!(!token.trim().is_empty(), "set LIMITER_TOKEN to the console's token");
        ensure!(
            token.trim().bytes().all(|byte| byte.is_ascii_graphic()),
            "LIMITER_TOKEN must be ASCII without spaces"
        );
        let url = url.trim().trim_end_matches('/');
        let is_plain = |uri: Uri| {
            matches!(uri.scheme_str(), Some("http" | "https")) && !url.contains(['@', '?', '#'])
        };
        ensure!(
            url.parse().is_ok_and(is_plain),
            "--url must be like http://127.0.0.1:3000/_limiter"
        );
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds everywhere"
        )]
        drop(rustls::crypto::ring::default_provider().install_default());
        // The token goes only to the server that was named: to no proxy, and after no redirect.
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(TIMEOUT));
        Ok(Self {
            agent: config.build().into(),
            url: url.to_owned(),
            authorization: format!("Bearer {}", token.trim()),
        })
    }

    pub(crate) fn get(&self, call: &str) -> Result<Value> {
        let request = self.agent.get(format!("{}/api/{call}", self.url));
        self.read(request.header("authorization", &self.authorization).call())
    }

    pub(crate) fn post(&self, call: &str, body: &Value) -> Result<Value> {
        let request =
            self.agent.post(format!("{}/api/{call}", self.url)).content_type("application/json");
        self.read(request.header("authorization", &self.authorization).send(body.to_string()))
    }

    fn read(&self, response: Result<Response<ureq::Body>, ureq::Error>) -> Result<Value> {
        let url = &self.url;
        let mut response = response.with_context(|| format!("cannot reach {url}"))?;
        let (status, body) = (response.status(), response.body_mut().read_to_vec()?);
        let body: Value = serde_json::from_slice(&body).unwrap_or_default();
        match (body["code"].as_str(), body["detail"].as_str()) {
            _ if status.is_success() && body["scope"].is_string() => Ok(body),
            (Some("needs_confirmation"), Some(how)) => bail!("{how}; add --yes if you mean it"),
            (Some("unauthorized"), Some(cause)) => bail!("{cause}; check LIMITER_TOKEN"),
            (Some(_), Some(cause)) => Err(anyhow!(cause.to_owned())),
            _ => bail!(
                "{url} answered {status}, and is no console; --url must end with the path where it is mounted"
            ),
        }
    }
}
