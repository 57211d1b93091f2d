//! An app's routes and middleware, in neither framework's terms.

use axum::http::Method;
use limiter_tower::Gate;

/// Middleware. Lists of it start with the outermost.
#[derive(Debug, Clone)]
pub(crate) enum Layer {
    Gate(Gate),
    /// Allows every origin.
    Cors,
    /// The framework's own remover of surplus slashes.
    Normalize,
    /// Answers 401 to a request without an `Identity`.
    RequireUser,
}

impl From<&Gate> for Layer {
    fn from(gate: &Gate) -> Self {
        Self::Gate(gate.clone())
    }
}

/// What the handlers under `/extract` take from a body.
#[derive(serde::Deserialize)]
pub(super) struct Login {
    pub(super) email: String,
}

/// One entry of the framework's router. A `GET` one also takes `HEAD`.
#[derive(Debug, Clone)]
pub(crate) struct Endpoint {
    pub(super) pattern: String,
    pub(super) layers: Vec<Layer>,
}

impl Endpoint {
    /// `pattern` is written as in a gate's rules, such as `GET /files/{*rest}`.
    pub(crate) fn new(pattern: &str) -> Self {
        Self { pattern: pattern.to_owned(), layers: Vec::new() }
    }

    pub(crate) fn layers(self, layers: impl Into<Vec<Layer>>) -> Self {
        Self { layers: layers.into(), ..self }
    }

    pub(super) fn method_and_path(&self) -> (Option<Method>, &str) {
        match self.pattern.split_once(' ') {
            Some((method, path)) => (Some(method.parse().unwrap()), path),
            None => (None, &self.pattern),
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Socket {
    #[default]
    Tcp,
    Unix,
}

/// With no endpoint and nothing nested, the handler answers every path. The paths under
/// `/extract` are apart: they answer with what one of the framework's extractors gives them.
#[derive(Debug, Default, Clone)]
pub(crate) struct Site {
    pub(super) socket: Socket,
    pub(super) around: Vec<Layer>,
    pub(super) layers: Vec<Layer>,
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) nested: Vec<(&'static str, Site)>,
}

impl Site {
    pub(crate) fn behind(gate: &Gate) -> Self {
        Self::default().layers([gate.into()])
    }

    /// Middleware added in the usual way: `Router::layer`, or `wrap`.
    pub(crate) fn layers(self, layers: impl Into<Vec<Layer>>) -> Self {
        Self { layers: layers.into(), ..self }
    }

    /// Middleware further out, which on axum too runs before routing.
    pub(crate) fn around(self, around: impl Into<Vec<Layer>>) -> Self {
        Self { around: around.into(), ..self }
    }

    pub(crate) fn endpoint(mut self, endpoint: Endpoint) -> Self {
        self.endpoints.push(endpoint);
        self
    }

    pub(crate) fn routes<'a>(self, patterns: impl IntoIterator<Item = &'a str>) -> Self {
        patterns.into_iter().map(Endpoint::new).fold(self, Self::endpoint)
    }

    /// Mounts the layers and endpoints of `site` with `nest`, or `scope`.
    pub(crate) fn nest(mut self, prefix: &'static str, site: Self) -> Self {
        self.nested.push((prefix, site));
        self
    }

    pub(crate) fn on(self, socket: Socket) -> Self {
        Self { socket, ..self }
    }

    pub(super) fn answers_everything(&self) -> bool {
        self.endpoints.is_empty() && self.nested.is_empty()
    }
}
