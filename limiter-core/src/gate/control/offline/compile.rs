//! Rules from a configuration alone, without the app's code.

use std::sync::Arc;

use crate::config::{Config, Settings};
use crate::gate::rules::{Context, Hooks, Registry, Rules};
use crate::metrics::Labels;
use crate::values::error::ConfigError;
use crate::values::key_part::KeyPart;
use crate::values::time::Clock;

/// `adjust` changes the settings first. A store is checked, and never dialled. Custom keys have no values.
pub(super) fn compile(
    config: &Config,
    clock: Clock,
    adjust: impl FnOnce(&mut Settings),
) -> Result<Arc<Rules>, ConfigError> {
    let (mut settings, mut hooks) = (config.settings(), Hooks::default());
    adjust(&mut settings);
    let by_backends = settings.backends.iter().flat_map(|(_, backend)| &backend.share_by);
    for part in settings.limits.iter().flat_map(|(_, limit)| &limit.key).chain(by_backends) {
        if let KeyPart::Custom(name) = part {
            hooks.keys.insert(name.to_lowercase(), Arc::new(|_| None));
        }
    }
    let context = Arc::new(Context::new(clock, hooks, Labels::default()));
    Registry::offline(settings.store.clone())
        .and_then(|mut registry| Rules::compile(&settings, None, &context, &mut registry, 0))
        .map(Arc::new)
        .map_err(|error| config.locate(error))
}
