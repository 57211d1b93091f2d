//! The one function through which a gate's rules change.

use std::sync::Arc;
use std::thread::{self, ThreadId};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::config::{Config, Settings};
use crate::gate::routes::Pattern;
use crate::gate::rules::steering::Overlay;
use crate::gate::rules::{Context, Registry, Rules};
use crate::metrics;
use crate::values::error::ConfigError;

/// The rules in force, and what it takes to make the next ones.
pub(super) struct Rulebook {
    /// Requests read these without a lock.
    pub(super) rules: ArcSwap<Rules>,
    pub(super) sources: Mutex<Sources>,
    /// The thread that built the gate, to notice an app that builds one in each worker.
    pub(super) built_on: ThreadId,
}

pub(super) struct Sources {
    registry: Registry,
    /// What the rules in force were compiled from: all other sources added up, and a console's overlay.
    pub(super) settings: Arc<Settings>,
    pub(super) overlay: Option<Overlay>,
    /// The limits, backends and routes that the builder added beside a [`Config`].
    from_builder: Settings,
    /// All else that code has set.
    from_code: Settings,
    /// Whether `from_code` was added to a file, which then must not define the same names. Rules that were
    /// all in code give way to a file's instead.
    code_adds_to_file: bool,
    /// The TOML that the rules in force were read from.
    pub(super) text: Option<Arc<str>>,
    /// Whether that TOML has routes. A watched file that loses them all is taken to be cut short.
    pub(super) file_has_routes: bool,
    /// Why the latest reload was rejected, if it was.
    pub(super) error: Option<ConfigError>,
}

/// What a reload puts in place.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Replaces {
    /// What was read from a file.
    File,
    /// What was read, and the limits, backends and routes that code had added to the previous [`Config`].
    Config,
}

impl Rulebook {
    /// `beside` is what the builder has set beside `config`. `registry` makes the first, empty one.
    pub(super) fn new(
        config: &Config,
        mut beside: Settings,
        context: Context,
        registry: fn(&Settings) -> Result<Registry, ConfigError>,
    ) -> Result<Self, ConfigError> {
        let from_builder = beside.take_entries();
        let from_code = beside.over(config.code.clone());
        let settings = from_builder.clone().over(from_code.clone()).over(config.file.clone());
        let mut registry = registry(&settings).map_err(|error| config.locate(error))?;
        let rules = Rules::compile(&settings, None, &Arc::new(context), &mut registry, 0);
        let rules = ArcSwap::from_pointee(rules.map_err(|error| config.locate(error))?);
        let (text, file_has_routes) = (config.source(), !config.file.routes.is_empty());
        let sources = Sources {
            registry,
            settings: Arc::new(settings),
            overlay: None,
            from_builder,
            from_code,
            code_adds_to_file: text.is_some(),
            text,
            file_has_routes,
            error: None,
        };
        Ok(Self { rules, sources: Mutex::new(sources), built_on: thread::current().id() })
    }

    /// Compiles `settings` under the overlay of `sources`. If they are wrong, nothing changes.
    pub(super) fn put_in_force(
        &self,
        sources: &mut Sources,
        settings: Arc<Settings>,
        version: u64,
    ) -> Result<(), ConfigError> {
        let (old, Sources { overlay, registry, .. }) = (self.rules.load_full(), &mut *sources);
        let new = Rules::compile(&settings, overlay.as_ref(), &old.context, registry, version)?;
        // Only a breaker that a console has newly forced or let go is touched, as the app may force one too.
        let forced = |rules: &Rules, name| {
            rules.steering.as_ref().zip(rules.backend_named(name))?.0.forced(name)
        };
        for state in new.backends.iter().chain(&old.backends).map(|backend| &backend.state) {
            if forced(&new, &state.name) != forced(&old, &state.name) {
                state.force(forced(&new, &state.name));
            }
        }
        self.rules.store(Arc::new(new));
        sources.settings = settings;
        Ok(())
    }

    /// Puts `config` in force or, if it is wrong, reports that and changes nothing.
    pub(super) fn reload(
        &self,
        config: Result<Config, ConfigError>,
        replaces: Replaces,
    ) -> Result<(), ConfigError> {
        let mut sources = self.sources.lock();
        let old = self.rules.load_full();
        let result = config.and_then(|config| {
            let mut kept = sources.from_code.clone();
            if replaces == Replaces::Config {
                kept.take_entries();
            }
            let from_code = config.code.clone().over(kept.clone());
            if !sources.code_adds_to_file {
                let identity = |text: &str| text.parse().map_or(text.to_owned(), Pattern::identity);
                kept = kept.yielding_to(&config.file, identity);
            }
            let in_code = config.code.clone().over(sources.from_builder.clone()).over(kept);
            let settings = in_code.over(config.file.clone());
            self.put_in_force(&mut sources, Arc::new(settings), old.version + 1)
                .map_err(|error| config.locate(error))?;
            (sources.from_code, sources.text) = (from_code, config.source());
            if replaces == Replaces::Config {
                sources.code_adds_to_file = sources.text.is_some();
            }
            sources.file_has_routes = !config.file.routes.is_empty();
            Ok(())
        });
        sources.error = result.clone().err();
        drop(sources);
        match &result {
            Ok(()) => tracing::info!("reloaded the limits"),
            Err(error) => {
                tracing::error!(%error, "cannot reload the limits; the old ones stay in force")
            }
        }
        let outcome = if result.is_ok() { "applied" } else { "rejected" };
        metrics::RELOADS.with(&old.context.labels.and("outcome", outcome)).increment(1);
        result
    }
}
