//! One named backend, ready for requests.

use std::sync::Arc;

use super::context::Context;
use super::key::key_sources;
use super::registry::Draft;
use crate::backend::{BackendConfig, BackendState};
use crate::config::Route;
use crate::gate::identity::KeySource;
use crate::values::error::ConfigError;

pub(crate) struct BackendRule {
    pub(crate) state: Arc<BackendState>,
    pub(crate) config: BackendConfig,
    pub(crate) share_by: Vec<KeySource>,
}

impl BackendRule {
    pub(super) fn new(
        name: &str,
        config: &BackendConfig,
        routes: &[(String, Route)],
        context: &Context,
        registry: &mut Draft<'_>,
    ) -> Result<Self, ConfigError> {
        config.validate()?;
        let names_it =
            |route: &Route| route.backend.iter().any(|own| own.trim().eq_ignore_ascii_case(name));
        let share_by = key_sources("share_by", &config.share_by, routes, names_it, context)?;
        Ok(Self { state: registry.backend(name), config: config.clone(), share_by })
    }
}
