//! Follows a configuration file.

use std::path::Path;
use std::sync::Weak;
use std::thread;
use std::time::{Duration, Instant};

use super::reload::{Replaces, Rulebook};
use crate::config::Config;

/// Reading the file by its path sees renames, symlink swaps and network file systems alike, where
/// change notifications miss some of each.
const READ_EVERY: Duration = Duration::from_millis(200);
/// How long a file is ignored if it is only the start of the one in force, as it may be half rewritten.
const WAIT_FOR_THE_REST: Duration = Duration::from_secs(5);

/// Reloads `rulebook` from `path` until it is dropped. `version` is that of its rules when watching
/// began: a file that has not changed since must not undo a later reload.
pub(super) fn watch(rulebook: &Weak<Rulebook>, path: &Path, version: u64) {
    let mut latest = Config::read(path);
    // When `latest` was first read, whether it has been acted on, and whether the file has ever changed.
    let (mut since, mut handled, mut changed) = (Instant::now(), false, false);
    loop {
        thread::sleep(READ_EVERY);
        let Some(rulebook) = rulebook.upgrade() else { return };
        let text = Config::read(path);
        // A text is acted on only once two reads agree, as a writer may be halfway through.
        if text != latest {
            (latest, since, handled, changed) = (text, Instant::now(), false, true);
        } else if !handled && (changed || rulebook.rules.load().version == version) {
            let in_force = rulebook.sources.lock().text.clone();
            if in_force.is_some() && text.as_deref().ok() == in_force.as_deref() {
                (rulebook.sources.lock().error, handled) = (None, true);
                continue;
            }
            let is_cut = |text: &str| {
                in_force
                    .as_ref()
                    .and_then(|all| all.strip_prefix(text))
                    .is_some_and(|rest| !rest.trim().is_empty())
            };
            let may_grow = text.as_deref().is_ok_and(is_cut) && since.elapsed() < WAIT_FOR_THE_REST;
            let had_routes = rulebook.sources.lock().file_has_routes;
            let config = text
                .and_then(|text| Config::from_text_of(path, &text)?.require_content(had_routes));
            if !(may_grow && config.is_ok()) {
                handled = true;
                // The reload itself logs and counts a mistake.
                drop(rulebook.reload(config, Replaces::File));
            }
        }
    }
}
